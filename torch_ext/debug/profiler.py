"""Profiles a running job on demand. It has the interface of ``torch_xla.debug.profiler``."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..capture.annotations import Function, StepTrace, active, annotate

if TYPE_CHECKING:
    from concurrent.futures import Future

    from ..remote.server import Server

__all__ = [
    "StepTrace",
    "Trace",
    "get_tracer_marked_step",
    "set_tracer_marked_step",
    "start_server",
    "start_trace",
    "stop_trace",
    "trace",
    "trace_detached",
    "trace_me",
]


def start_server(port: int, only_on_master: bool = True, *, host: str = "127.0.0.1") -> "Server | None":
    """Lets :func:`trace`, XProf and TensorBoard capture this process. Until one does, nothing is recorded.

    Args:
        port: Where to listen. 0 takes any free port.
        only_on_master: Start nothing where ``LOCAL_RANK`` is above 0.
        host: The address to listen on. Through loopback, only the job's user and root are served. Whoever
            reaches any other address can profile the job: there is no authentication.

    Returns:
        The server, or None on another local rank. Keep it: it stops when it is garbage collected, or at its
        ``stop()``. Its ``port`` is the port that it listens on.

    Raises:
        RuntimeError: The port is invalid or busy.
    """
    from ..remote import environment, service
    from ..remote.server import Server

    if only_on_master and environment.local_rank() > 0:
        return None
    service.load_recorder()  # imports torch, which starts the server of TORCH_EXT_PROFILER_PORT
    return environment.server_at(host, port) or Server(port, host)


def trace(
    service_addr: str,
    logdir: str | os.PathLike[str],
    duration_ms: int = 1000,
    num_tracing_attempts: int = 3,
    host_tracer_level: int = 2,
    device_tracer_level: int = 1,
    delay_ms: int = 0,
    timeout_s: float = 120,
    interval_s: float = 5,
) -> str:
    """Captures from running jobs, all from the same moment, and waits for the result. Needs no torch.

    Args:
        service_addr: Servers, separated by commas, such as ``"localhost:9012,localhost:9013"``.
        logdir: A folder or an fsspec URL. Only this process writes to it.
        duration_ms: How long to record, up to ten minutes.
        num_tracing_attempts: How many captures in a row an idle job gets before a pause.
        host_tracer_level: 1 records annotations and steps, 2 adds ops and modules, and 3 adds shapes, stacks
            and memory.
        device_tracer_level: 1 records the mps track, and 0 does not.
        delay_ms: How long to wait before recording, up to ten minutes.
        timeout_s: How long to go on trying servers that are unreachable, busy or idle.
        interval_s: The pause between those tries.

    Returns:
        The new folder under ``logdir/plugins/profile``, with an XSpace and a saved profile from each server.

    Raises:
        RuntimeError: A server gave no profile. The error's ``failures`` maps each such address to
            ``"unreachable"``, ``"busy"``, ``"idle"`` or ``"failed"``. Its ``folder`` holds the profiles of
            the others, or is None.
    """
    arguments = dict(locals())  # before the import adds a name
    from ..remote.client import Tracer

    return Tracer(**arguments).run()


def trace_detached(*args: Any, **kwargs: Any) -> "Future[str]":
    """Runs :func:`trace`, with the same arguments, in a thread. A wrong argument raises at once.

    Returns:
        A :class:`concurrent.futures.Future`, whose ``result()`` gives the folder or raises the error. An
        error is also logged. A script that ends waits for a capture in progress, but for no retry.
    """
    from ..remote.client import Tracer, run_detached

    return run_detached(Tracer(*args, **kwargs))


def start_trace(log_dir: str | os.PathLike[str]) -> None:
    """Records this process until :func:`stop_trace`, as :func:`trace` does by default, with no server.

    Raises:
        RuntimeError: A profile is running already.
    """
    from ..remote import in_process

    in_process.start_trace(log_dir)


def stop_trace() -> str:
    """Ends :func:`start_trace`, writes its XSpace and its saved profile, and returns their folder.

    If the writing fails, the capture is kept, and another call tries again.

    Raises:
        RuntimeError: :func:`start_trace` was not called.
    """
    from ..remote import in_process

    return in_process.stop_trace()


Trace = annotate


def trace_me(scope: str) -> Callable[[Function], Function]:
    """A decorator that puts each call of a function in a :class:`Trace` named ``scope``."""
    return Trace(scope)


def get_tracer_marked_step() -> bool:
    """Whether a :class:`StepTrace` has been entered since the flag was last cleared."""
    return active.marked_step


def set_tracer_marked_step(value: bool) -> None:
    """Sets or clears the flag of :func:`get_tracer_marked_step`."""
    active.marked_step = value
