"""Lets a script save fake tensors and load checkpoints as fake ones. The sandbox discards what is saved."""

import functools
import importlib
import importlib.util
import threading
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from . import fake_values
from .fake_values import for_real, has_values, value_of
from .fakes import Listener, unrecorded
from .patching import Undo

_NOT_SAVED = "A checkpoint was not saved, since its tensors are fake."


def patch_checkpoints(undo: Undo, listener: Listener) -> None:
    _patch_pickling(undo, listener)
    _patch_loading(undo, listener)
    _patch_safetensors(listener)


def _rebuild_fake(shape: Any, stride: Any, dtype: torch.dtype, device: str) -> torch.Tensor:
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is None:
        raise RuntimeError("This was saved by an estimate, and its tensors have no values.")
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)


def _patch_pickling(undo: Undo, listener: Listener) -> None:
    def reduce(self: FakeTensor, protocol: int) -> Any:
        """Only the shape is saved, so that a large model takes no memory or disk."""
        listener.note(_NOT_SAVED)
        if isinstance(self, torch.nn.Parameter):
            return torch._utils._rebuild_parameter, (self.data, self.requires_grad, {})
        if not fake_values.is_known(self):
            return _rebuild_fake, (tuple(self.shape), self.stride(), self.dtype, str(self.device))
        with unrecorded(), for_real():
            return value_of(self).clone().__reduce_ex__(protocol)

    undo.patch(FakeTensor, "__reduce_ex__", reduce)
    undo.enter_context(torch.serialization.safe_globals([_rebuild_fake]))


def _patch_loading(undo: Undo, listener: Listener) -> None:
    """torch.load gives fake tensors without an op, and without values. To resume, counters need theirs."""
    load, place = torch.serialization._load, torch._utils._restore_device_fake_mode
    loading = threading.local()

    def load_with_archive(archive: Any, *args: Any, **options: Any) -> Any:
        names = [name for name in archive.get_all_records() if name.startswith("data/")]
        loading.archive, loading.names = archive, {archive.get_record_offset(name): name for name in names}
        try:
            return load(archive, *args, **options)
        finally:
            vars(loading).clear()

    def place_and_follow(tensor: torch.Tensor) -> torch.Tensor:
        tensor = place(tensor)
        if isinstance(tensor, FakeTensor):
            listener.on_result(tensor, tensor.fake_device.type)
            offset = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
            name = getattr(loading, "names", {}).get(offset)
            if name and tensor.numel() and fake_values.is_small(tensor) and not has_values(tensor):
                with unrecorded(), for_real():
                    values = torch.frombuffer(bytearray(loading.archive.get_record(name)), dtype=torch.uint8)
                    fake_values.copy_values(values, tensor)
        return tensor

    def with_real_state(set_state: Any) -> Any:
        def call(state: torch.Tensor, *args: Any) -> None:
            with unrecorded(), for_real():
                set_state(value_of(state) if isinstance(state, FakeTensor) else state, *args)

        return call

    listener.patch(torch.serialization, "_load", load_with_archive)
    listener.patch(torch._utils, "_restore_device_fake_mode", place_and_follow)
    for owner in (torch, torch.random, torch.mps):
        listener.patch(owner, "set_rng_state", with_real_state(owner.set_rng_state))


def _patch_safetensors(listener: Listener) -> None:
    """It reads each tensor's memory through a pointer, so fake tensors are left out of its files."""
    if importlib.util.find_spec("safetensors") is None:
        return
    library = importlib.import_module("safetensors.torch")

    def flatten_none(flatten: Any, _: object, *args: Any) -> Any:
        listener.note(_NOT_SAVED)
        return flatten({}, *args)

    for name in {"_flatten", "_flatten_as_ptr"} & vars(library).keys():
        listener.patch(library, name, functools.partial(flatten_none, getattr(library, name)))
