"""Adds CUDA's launches and kernels to a capture."""

import functools
import os
import tempfile

import pyarrow as pa
import torch

from .._torch import kineto
from .._torch.patching import Undo, attempt
from ..events.metadata import Metadata
from ..passes.joining import join_kernels

_LOSS = "CUDA's kernels are not recorded"


class CudaActivity:
    def __init__(self, undo: Undo, problems: list[str], is_asked_for: bool) -> None:
        is_wanted = is_asked_for and kineto.cuda_is_present()
        self._kineto = attempt(_LOSS, problems, kineto.Kineto, undo, "cuda") if is_wanted else None

    def add_to(self, rows: pa.Table, metadata: Metadata) -> pa.Table:
        if self._kineto is not None and self._kineto.has_stopped:
            joined = attempt(_LOSS, metadata.notes, lambda: join_kernels(rows, metadata, *self._trace))
            if joined is not None:
                return joined
        if torch.cuda.is_initialized():
            metadata.notes.append(
                "Times of CUDA ops are launch times: the GPU may finish them later. "
                + ("Its own are added at the stop." if self._kineto else "device_time=True records its own.")
            )
        return rows

    @functools.cached_property
    def _trace(self) -> tuple[pa.Table, Metadata]:
        """Through a file, which is read a column at a time. Kineto's other way makes an object an event."""
        from ..formats.traces import read_trace

        assert self._kineto is not None
        with tempfile.TemporaryDirectory(prefix="torch_ext-") as folder:
            self._kineto.save(path := os.path.join(folder, "trace.json"))
            return read_trace(path)
