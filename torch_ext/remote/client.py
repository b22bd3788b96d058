"""Captures from running jobs, with retries. Nothing here needs torch."""

import logging
import math
import numbers
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .. import _forks
from ..formats.files import PathLike
from ..formats.logdir import Logdir, Run
from . import attempt, protocol
from .addresses import Address, Target, parse_list
from .attempt import Failure

_log = logging.getLogger(__package__)


class TraceError(RuntimeError):
    """``failures`` gives the reason for each address, and ``folder`` holds what the others sent."""

    failures: dict[str, str]
    folder: str | None


class Tracer:
    """Checks its arguments at once, and captures in ``run``."""

    def __init__(
        self,
        service_addr: str,
        logdir: PathLike,
        duration_ms: int = 1000,
        num_tracing_attempts: int = 3,
        host_tracer_level: int = 2,
        device_tracer_level: int = 1,
        delay_ms: int = 0,
        timeout_s: float = 120,
        interval_s: float = 5,
        *,
        parse: Callable[[str], Target] = Address.parse,
    ) -> None:
        if not isinstance(service_addr, str):
            raise TypeError(
                f"service_addr must be a string of comma-separated addresses, not {service_addr!r}"
            )
        self._addresses = parse_list(service_addr, parse)
        self._request = protocol.Request(
            duration_ms=_whole("duration_ms", duration_ms, 1, protocol.MAX_DURATION_MS),
            start_unix_ns=0,
            host_level=_whole("host_tracer_level", host_tracer_level, 1, 3),
            device_level=_whole("device_tracer_level", device_tracer_level, 0, 1),
            session=uuid.uuid4().hex.encode(),
        )
        self._attempts = _whole("num_tracing_attempts", num_tracing_attempts, 1, math.inf)
        self._delay_ms = _whole("delay_ms", delay_ms, 0, protocol.MAX_DELAY_MS)
        self._timeout_s = _number("timeout_s", timeout_s, 0, math.inf)
        self._interval_s = _number("interval_s", interval_s, 0, math.inf)
        self._logdir = Logdir(logdir)
        self._run: Run | None = None
        self._run_lock = threading.Lock()
        self._failures: dict[Target, Failure] = {}
        self._start = 0.0

    def run(
        self, should_go_on: Callable[[], bool] = lambda: True, tell: Callable[[str], None] = _log.info
    ) -> str:
        self._start = time.monotonic() + self._delay_ms / 1000
        deadline = self._start + self._timeout_s
        self._capture(self._addresses)
        while True:
            for _ in range(self._attempts - 1):
                if not (self._missing("idle") and should_go_on()):
                    break
                self._retry(self._missing("idle"))
            missing = self._missing("unreachable", "busy", "idle")
            if not missing or time.monotonic() >= deadline:
                break
            tell(f"No profile yet: {'; '.join(self._described())}")
            if not _sleep_until(min(time.monotonic() + self._interval_s, deadline), should_go_on):
                break
            self._retry(missing)
        if self._failures or self._run is None:
            raise self._error()
        return self._run.location

    def _missing(self, *reasons: str) -> list[Target]:
        return [address for address, (reason, _) in self._failures.items() if reason in reasons]

    def _capture(self, addresses: list[Target]) -> None:
        delay_ms = max(0, round((self._start - time.monotonic()) * 1000))
        others = {address: failure for address, failure in self._failures.items() if address not in addresses}
        self._failures = others | attempt.capture(addresses, self._request, delay_ms, self._save)

    def _retry(self, missing: list[Target]) -> None:
        """Tries the missing hosts. If one answers, all that have answered are captured again, together."""
        self._capture(missing)
        answered = {address for address in self._addresses if address not in self._failures}
        if answered & set(missing) and answered - set(missing):
            self._capture([address for address in self._addresses if address in answered])

    def _save(self, name: str, data: bytes) -> None:
        with _forks.holding(self._run_lock):
            self._run = self._run or self._logdir.new_run(time.time())
        self._run.write(name, [data])

    def _described(self) -> list[str]:
        from ..report.text import printable

        failures = sorted(self._failures.items(), key=lambda item: self._addresses.index(item[0]))
        return [f"{address} {reason}: {printable(detail)}" for address, (reason, detail) in failures]

    def _error(self) -> TraceError:
        lines = [f"No profile from {len(self._failures)} of {len(self._addresses)} addresses:"]
        lines += [f"  {line}" for line in self._described()]
        folder = self._run.location if self._run else None
        error = TraceError("\n".join([*lines, f"What was captured is in {folder}"] if folder else lines))
        error.failures = {str(address): reason for address, (reason, _) in self._failures.items()}
        error.folder = folder
        return error


def run_detached(tracer: Tracer) -> Future[str]:
    future: Future[str] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            # A script that has ended waits for the capture in progress, but for no retry.
            folder = tracer.run(should_go_on=threading.main_thread().is_alive)
            with _forks.allowed():  # this runs the job's callbacks
                future.set_result(folder)
        except Exception as error:
            _log.warning("trace_detached failed. %s", error)  # torch_xla's scripts never read the future
            with _forks.allowed():
                future.set_exception(error)

    _forks.thread(work, name="profiler client", daemon=False).start()
    return future


@_forks.allowed()
def _sleep_until(moment: float, should_go_on: Callable[[], bool]) -> bool:
    while should_go_on() and (left := moment - time.monotonic()) > 0:
        time.sleep(min(left, 0.05))
    return should_go_on()


def _number(name: str, value: Any, least: float, most: float) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not least <= float(value) <= most:
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be {bounds}, not {value!r}")
    return float(value)


def _whole(name: str, value: Any, least: float, most: float) -> int:
    if not _number(name, value, least, most).is_integer():
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return int(value)
