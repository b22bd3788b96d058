"""Runs Kineto, torch's own tracer, beside our recorder. Only it can see CUDA's kernels."""

import os
from typing import Any

import torch

from .patching import Undo, require


def cuda_is_present() -> bool:
    return torch.backends.cuda.is_built() and torch.cuda.is_available()


class Kineto:
    """Records from now until ``undo`` closes: the device's activity alone, or with no device the CPU's."""

    def __init__(self, undo: Undo, device: str | None) -> None:
        theirs: Any = torch.autograd.profiler
        # Preparing a second trace would cancel the first.
        if theirs._is_profiler_enabled or torch.autograd._profiler_enabled():
            raise RuntimeError("torch.profiler is running")
        # Otherwise only the thread that started it could stop it.
        everywhere = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
        self._profile = theirs.profile(
            use_device=device, use_cpu=device is None, use_kineto=True, experimental_config=everywhere
        )
        require(self._profile.use_device == device, "Kineto can trace the device")
        self._pid = os.getpid()
        undo.callback(self._stop)
        self._profile.__enter__()

    def _stop(self) -> None:
        # A forked child must not touch CUDA.
        if os.getpid() == self._pid and self._profile.kineto_results is None:
            self._profile.use_device = None  # or it would wait for the device, which may be stuck
            self._profile.__exit__(None, None, None)

    @property
    def has_stopped(self) -> bool:
        return self._profile.kineto_results is not None

    def save(self, path: str) -> None:
        """Writes a Chrome trace. Kineto does that only once."""
        self._profile.kineto_results.save(path)
