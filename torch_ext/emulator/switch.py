"""Switches the device on, where that is possible and wanted."""

import atexit
import os
import sys
import threading

from .._guest import raise_if_the_jobs, warn_user
from . import reports, settings

_lock = threading.RLock()
_on = False
_early_seed: tuple[int, int] | None = None  # the device's, and the CPU's at that time
# Set by the pytest plugin, which asks again and reports a refusal better than a failed `import torch` does.
refusal_can_wait = False


def is_emulated() -> bool:
    """Whether ``device="mps"`` is the emulated device in this process."""
    return _on


def metal_works() -> bool:
    if _on:
        return False
    import torch

    return torch.mps.is_available()


def emulate(*, memory: int | str | None = None, macos_version: str | tuple[int, ...] | None = None) -> None:
    """Switches on an emulated ``mps`` device for the rest of the process. Does nothing where Metal works.

    ``device="mps"`` and ``torch.mps`` then work on this machine's CPU, and refuse what a Mac refuses.
    Call it before the code that picks a device. A later call only changes the settings that it is given.
    See :doc:`/emulator`.

    Args:
        memory: What ``torch.mps.recommended_max_memory()`` reports, in bytes or as a string such as
            ``"8GiB"``. As on a Mac, allocation fails at 1.7 times this, unless
            ``PYTORCH_MPS_HIGH_WATERMARK_RATIO`` or the memory fraction says otherwise.
            The default is three quarters of this machine's RAM.
        macos_version: The version for ``torch.backends.mps.is_macos_or_newer``, such as ``"14.4"`` or
            ``(14, 4)``. The default is 15.6.

    Raises:
        RuntimeError: On a Mac whose Metal does not work, and beside another usable accelerator. The message
            says what to do, and the process is left as it was.
    """
    size = None if memory is None else settings.parse_memory(memory)
    version = None if macos_version is None else settings.parse_macos_version(macos_version)
    if metal_works():  # imports torch, which may itself start the device
        return
    with _lock:
        _start()
        from .._native import load
        from .._torch.emulator_patches import forget_cached_answers

        if size is not None:
            load("emulator").set_memory_size(size)
        if version is not None:
            load("emulator").set_macos_version(*version)
            forget_cached_answers()


def ensure_device() -> None:
    """For calls that torch would refuse for want of Metal: starts the device unasked, and says so."""
    if _on or metal_works():
        return
    with _lock:
        if not _start():
            return
    reports.warn_at(
        reports.find_call_site(),
        "This machine has no Metal, so torch_ext has started its emulated mps device, which runs on the CPU. "
        "Call torch_ext.mps.emulate() first to start it without this warning.",
        UserWarning,
    )


def remember_seed(seed: int) -> None:
    """Keeps a seed for a device that is not on yet. A later ``torch.manual_seed`` outranks it."""
    global _early_seed
    import torch

    _early_seed = torch.Generator().manual_seed(int(seed)).initial_seed(), torch.initial_seed()


def start_from_environment() -> None:
    """Called at the end of ``import torch``."""
    if not settings.is_requested():
        return
    try:
        emulate()
    except RuntimeError as error:
        raise_if_the_jobs(error)
        if not refusal_can_wait:
            raise


def _start() -> bool:
    """Whether this call started the device. Every check that can refuse it runs before torch is changed."""
    global _on
    if _on:
        return False
    import torch

    from .._native import load
    from .._torch import emulator_patches
    from . import op_table

    _refuse_if(_obstacle())
    watermarks, falls_back, table = settings.watermarks(), settings.falls_back(), op_table.load()
    native = load("emulator")
    _refuse_if(native.obstacle())
    native.set_memory_size(settings.default_memory())
    native.set_watermarks(*watermarks)
    native.set_macos_version(*settings.DEFAULT_MACOS_VERSION)
    native.start(*(table[key] for key in op_table.KEYS), falls_back, reports)
    os.register_at_fork(after_in_child=native.start_autograd_thread)
    atexit.register(native.prepare_for_exit)
    notes = emulator_patches.apply(native)
    if _early_seed is not None and _early_seed[1] == torch.initial_seed():
        torch.mps.manual_seed(_early_seed[0])
    _on = True
    for note in notes:
        warn_user(note)
    return True


def _refuse_if(obstacle: str) -> None:
    if obstacle:
        raise RuntimeError(f"The emulated mps device cannot start: {obstacle}.")


def _obstacle() -> str:
    import torch

    if sys.platform == "darwin" or torch.backends.mps.is_built():
        return (
            "Metal does not work on this Mac, and the macOS build of torch keeps the mps device for itself. "
            "Use macOS 14 or newer on Apple silicon, or run in a Linux container"
        )
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return ""
    if accelerator.type != "cuda":
        return (
            f"torch allows one accelerator in a process, and this one has {accelerator.type}. "
            "Use the CPU build of torch, without plugins for other devices"
        )
    if torch.cuda.is_available():
        return (
            "torch allows one accelerator in a process, and this one can use a CUDA GPU. "
            'Hide the GPU by starting Python with CUDA_VISIBLE_DEVICES="", or use the CPU build of torch'
        )
    return ""
