"""Supplies the parts of torch's Python side that only a macOS build has compiled in, and nothing else."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from .._torch import releases
from .streams import stream_base

if TYPE_CHECKING:
    from torch import UntypedStorage


def apply(native: Any) -> None:
    import torch

    _patch_storages(native)
    for name, value in {
        "_has_mps": True,
        "_mps_get_name": lambda: "Emulated mps device",
        "_mps_get_core_count": lambda: 8,
        "_mps_host_alias_storage": _host_alias,
        "_mps_isCaptureEnabled": lambda: False,
        "_mps_isCapturing": lambda: False,
        "_mps_startCapture": _needs_metal("Metal capture"),
        "_mps_stopCapture": _needs_metal("Metal capture"),
        "_mps_loadMetalllib": _needs_metal("Loading a Metal library"),
        "_mps_loadMetallibFromPath": _needs_metal("Loading a Metal library"),
        "_mps_compileShader": _needs_metal(
            "Compiling a shader",
            " Inductor compiles shaders: give torch.compile backend='aot_eager' or backend='eager' here.",
        ),
    }.items():
        setattr(torch._C, name, value)
    if releases.has_streams():
        releases.supply_stream_base(stream_base(native))
    forget_cached_answers()


def forget_cached_answers() -> None:
    import torch

    mps = torch.backends.mps
    for function in (
        mps.is_available,
        mps.is_macos_or_newer,
        mps.is_macos13_or_newer,
        torch.get_device_module,
    ):
        getattr(function, "cache_clear", lambda: None)()


def _needs_metal(action: str, advice: str = "") -> Callable[..., NoReturn]:
    def refuse(*args: object) -> NoReturn:
        raise RuntimeError(f"{action} needs Metal, which the emulated mps device does not have.{advice}")

    return refuse


def _host_alias(storage: UntypedStorage) -> UntypedStorage:
    import torch

    if not isinstance(storage, torch.UntypedStorage):
        raise TypeError("_mps_host_alias_storage: expected a torch.UntypedStorage")
    if storage.device.type != "mps":
        raise RuntimeError(f"getHostAliasStorage: expected an MPS storage, got device={storage.device}")
    alias: Any = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    alias._owner = storage
    return alias


def _patch_storages(native: Any) -> None:
    import torch

    storage_type: Any = torch.UntypedStorage
    original_new, original_resize = storage_type.__new__, storage_type.resize_

    def new(cls: type, *args: Any, **options: Any) -> UntypedStorage:
        device = options.get("device")
        if device is None or torch.device(device).type != "mps":
            return original_new(cls, *args, **options)
        is_size = len(args) == 1 and hasattr(args[0], "__index__")
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            if is_size:
                return torch.empty(operator.index(args[0]), dtype=torch.uint8, device="mps").untyped_storage()
            on_cpu = original_new(cls, *args, **{**options, "device": "cpu"})
            return new(cls, on_cpu.nbytes(), device="mps").copy_(on_cpu)

    def resize_(self: UntypedStorage, size: int) -> UntypedStorage:
        if self.device.type != "mps":
            return original_resize(self, size)
        if operator.index(size) < 0:
            raise RuntimeError(f"Cannot resize a storage to {size} bytes")
        native.resize_storage(self._cdata, size)
        return self

    storage_type.__new__ = staticmethod(new)
    storage_type.resize_ = resize_
