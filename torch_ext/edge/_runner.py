"""Runs a .pte program in ExecuTorch's Python runtime, with its event tracer on."""

import os
import socket
import tempfile
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._torch import edge
from ..events.metadata import Metadata
from ..formats.files import PathLike
from ..passes.callbacks import Callback, checked_callbacks
from ..result import Profile
from ._dump_profile import profile_of
from ._etdump import RUN, TRACER_REMEDY, read_dump
from ._etrecord import read_record
from ._matching import choose_method
from ._program import Value, read_plan
from ._sources import Source, label, read_source


def profile_program(
    pte: Source,
    inputs: Any,
    etrecord: Any = None,
    method: str = "forward",
    runs: int = 10,
    warmup: int = 1,
    *,
    data_path: PathLike | None = None,
    post_process: Callback | Iterable[Callback] | None = None,
) -> Profile:
    """Runs an ExecuTorch program on this machine, and profiles it. Needs the extra ``executorch``.

    Args:
        pte: the program, as a path, bytes, a binary file, or what ``to_executorch()`` returned.
        inputs: the method's arguments, as they were given to ``torch.export.export``. They are not changed.
        etrecord: the program's ETRecord, as a path, bytes, a binary file or the object. It gives ops their
            modules and lines.
        method: the method to run.
        runs: how many runs to record. Each is a step.
        warmup: how many runs to do before those.
        data_path: the .ptd file of a program that keeps its weights apart.
        post_process: functions from an event table to an event table. They see the modules and stacks.

    Raises:
        ImportError: executorch is not installed.
        ValueError: the inputs do not fit, a file is damaged, or the ETRecord is another program's.
        RuntimeError: the runtime has no event tracer, or could not run the program.
    """
    callbacks = checked_callbacks(post_process)
    for name, count, least in (("runs", runs, 1), ("warmup", warmup, 0)):
        if not isinstance(count, int | np.integer) or count < least:
            raise ValueError(f"{name} must be a whole number, {least} or more, not {count!r}")
    runtime = _runtime()
    program = read_source(pte.buffer if hasattr(pte, "write_to_file") else pte, "pte")  # type: ignore[union-attr]
    plan = read_plan(program, method, label(pte, "pte"))
    arguments = _checked_inputs(inputs, plan.inputs, method)
    record = None if etrecord is None else read_record(etrecord)
    if record is not None:
        choose_method(record, method, {}, plan)  # to refuse it before a long run
    options = {} if data_path is None else {"data_path": os.path.expanduser(data_path)}

    data, ended_ns = _run(runtime, program, options, method, arguments, warmup + runs)
    dump = read_dump(data, "The runtime's dump")
    blocks = dump.block[dump.role == RUN]
    if len(blocks) < runs:
        raise RuntimeError(f"The runtime's dump holds {len(blocks)} of the {warmup + runs} runs.")
    dump = dump.take(np.flatnonzero(dump.block >= blocks[-runs]))
    span_ns = int(dump.end[-1] - dump.start[dump.role == RUN][0])
    metadata = Metadata(host=socket.gethostname(), pid=os.getpid(), origin_unix_ns=ended_ns - span_ns)
    return profile_of(dump, record, method, plan, metadata, callbacks)


def _runtime() -> Any:
    import torch

    try:
        from executorch.runtime import Runtime
    except ImportError as error:
        # Some releases of ExecuTorch require one release of torch, and pip would replace this torch with it.
        release = torch.__version__.partition("+")[0]
        raise ImportError(
            f"profile_program needs ExecuTorch, which could not be imported ({error}). To get a release that "
            f"fits this torch, run: pip install 'executorch>=1.5.1' torch=={release}"
        ) from error
    return Runtime.get()


def _run(
    runtime: Any, program: bytes, options: dict[str, str], name: str, arguments: list[Any], count: int
) -> tuple[bytes, int]:
    """The dump, and the wall-clock time at which the last run ended."""
    try:
        loaded = runtime.load_program(program, enable_etdump=True, **options)
        method = loaded.load_method(name)
    except RuntimeError as error:
        raise RuntimeError(
            f"ExecuTorch could not load {name!r}: {error}. The file must be whole, its kernels must be in "
            "this runtime, and weights that are kept apart need data_path=. A program for a backend besides "
            f"{', '.join(runtime.backend_registry.registered_backend_names)} has to run on its device: "
            "read its dump with load_etdump."
        ) from error
    for _ in range(count):
        try:
            method.execute(arguments)
        except RuntimeError as error:
            raise RuntimeError(
                f"ExecuTorch could not run {name!r}: {error}. Its log on stderr names the op. "
                "Check that the inputs are like those that the model was exported with."
            ) from error
    ended_ns = time.time_ns()
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "etdump")
        loaded.write_etdump_result_to_file(path, os.path.join(folder, "debug_buffer"))
        if not os.path.exists(path) or os.path.getsize(path) == 0:
            raise RuntimeError(f"This ExecuTorch runtime was built without its event tracer. {TRACER_REMEDY}")
        return read_source(path, "etdump"), ended_ns


def _checked_inputs(inputs: Any, wanted: list[Value], method: str) -> list[Any]:
    """The runtime answers a wrong input with an error code, or by ending the process."""
    given = edge.flat_inputs(inputs)
    advice = "Pass inputs like those that the model was exported with."
    if len(given) != len(wanted):
        expected = "; ".join(map(_describe, wanted)) or "none"
        raise ValueError(f"{method!r} takes {len(wanted)} inputs ({expected}), not {len(given)}. {advice}")
    for place, (value, spec) in enumerate(zip(given, wanted, strict=True)):
        found = _value_of(value)
        if not _accepts(spec, found):
            raise ValueError(
                f"Input {place} of {method!r} must be {_describe(spec)}, not {_describe(found)}. {advice}"
            )
    return [_laid_out(v, spec) if spec.kind == "tensor" else v for v, spec in zip(given, wanted, strict=True)]


def _value_of(value: Any) -> Value:
    import torch

    if isinstance(value, torch.Tensor):
        return Value("tensor", str(value.dtype).removeprefix("torch."), tuple(value.shape))
    return Value("None" if value is None else type(value).__name__)


def _accepts(spec: Value, found: Value) -> bool:
    if spec.dynamic and len(spec.shape) == len(found.shape):
        fits = all(size <= bound for size, bound in zip(found.shape, spec.shape, strict=True))
    else:
        fits = spec.shape == found.shape
    return fits and spec.kind == found.kind and spec.dtype in (None, found.dtype)


def _describe(value: Value) -> str:
    if value.kind != "tensor":
        return f"a value of type {value.kind}"
    shape = f"up to {list(value.shape)}" if value.dynamic else list(value.shape)
    return f"a tensor of {value.dtype or 'another type'} with shape {shape}"


def _laid_out(tensor: Any, spec: Value) -> Any:
    """A copy on the CPU, in the memory order that the program expects."""
    import torch

    order = list(spec.dim_order or range(tensor.dim()))
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
