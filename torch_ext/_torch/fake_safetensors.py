"""Lets safetensors save and load in an estimate. It reads and writes tensors' memory through pointers."""

import importlib
import importlib.util
import io
import json
from collections.abc import Callable
from typing import Any, BinaryIO

import torch
from torch._subclasses.fake_tensor import FakeTensor

from .fake_values import for_real, is_known, value_of
from .fakes import Listener, unrecorded


class _Tensors(dict[str, torch.Tensor]):
    """Goes to the writer in place of the pointers."""


def patch_safetensors(listener: Listener, on_save: Callable[[], None]) -> None:
    if importlib.util.find_spec("safetensors") is None:
        return
    package, library, arrays = (
        importlib.import_module(f"safetensors{part}") for part in ("", ".torch", ".numpy")
    )
    dtype_names = {dtype: name for name, dtype in library._TYPES.items()}
    as_array, serialize = torch.asarray, package.serialize

    def write(tensors: Any, metadata: Any, file: BinaryIO) -> None:
        if isinstance(tensors, _Tensors):
            on_save()
            with unrecorded(), for_real():
                _write_with_holes(tensors, metadata, dtype_names, file)
        else:
            file.write(serialize(tensors, metadata=metadata))

    def write_file(tensors: Any, filename: Any, metadata: Any = None) -> None:
        """Its own renames a temporary file by a bare system call, which the sandbox does not see."""
        with open(filename, "wb") as file:
            write(tensors, metadata, file)

    def write_bytes(tensors: Any, metadata: Any = None) -> bytes:
        write(tensors, metadata, file := io.BytesIO())
        return file.getvalue()

    def view_mapped_file(source: object, **options: Any) -> torch.Tensor:
        """It loads a tensor by this call, which reads the real storage through ops."""
        if not isinstance(source, torch.UntypedStorage):
            return as_array(source, **options)
        with unrecorded(), for_real():
            return as_array(source, **options)

    for owner in (package, library, arrays):
        listener.patch(owner, "serialize_file", write_file)
    for name in {"_flatten", "_flatten_as_ptr"} & vars(library).keys():
        listener.patch(library, name, lambda tensors, *_: _Tensors(tensors))
    listener.patch(library, "serialize", write_bytes)
    listener.patch(torch, "asarray", view_mapped_file)


def _write_with_holes(tensors: _Tensors, metadata: Any, dtype_names: dict[Any, str], file: BinaryIO) -> None:
    """Only tensors whose values are known are written. The rest read as zeros, and take no disk."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    size = 0
    for name, tensor in sorted(
        tensors.items(), key=lambda item: -item[1].element_size()
    ):  # so each is aligned
        place = [size, size := size + tensor.nbytes]
        header[name] = {
            "dtype": dtype_names[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": place,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    start = file.write(len(text).to_bytes(8, "little") + text)
    if size:
        file.seek(start + size - 1)
        file.write(b"\0")
    for name, tensor in tensors.items():
        if not isinstance(tensor, FakeTensor) or is_known(tensor):
            values = value_of(tensor) if isinstance(tensor, FakeTensor) else tensor.detach().cpu()
            file.seek(start + header[name]["data_offsets"][0])
            file.write(values.reshape(-1).view(torch.uint8).numpy().tobytes())
