"""What each call of the profiler service does. Slow work runs on a thread of its own."""

import contextlib
import functools
import importlib
import threading
import time
from collections.abc import Callable
from types import ModuleType

from . import protocol
from .connection import Cancel, Respond
from .protocol import CallError, Chunks, Request, Status

_READY_WAIT_S = 4.0
_EXIT_WAIT_S = 5.0


class Order:
    """A request, and the two ways in which another thread ends it early."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.ended = threading.Event()
        self.cancelled = False

    def cancel(self) -> None:
        self.cancelled = True
        self.ended.set()


def load_recorder() -> ModuleType:
    """Loads all that a capture needs, which may build the compiled library."""
    module = importlib.import_module(".recorder", __package__)
    module.prepare()
    return module


class Service:
    """Lives on the server's thread. ``post`` runs a function there."""

    def __init__(self, post: Callable[[Callable[[], None]], None]) -> None:
        self._post = post
        self._order: Order | None = None
        self._capturing: threading.Thread | None = None
        self._loading: threading.Thread | None = None
        self._is_answering = False

    def begin(self, method: str, message: bytes, respond: Respond) -> Cancel | None:
        if method == protocol.SERVICE + "Profile":
            return self._profile(protocol.read_request(message, time.time_ns()), respond)
        if method == protocol.SERVICE + "Monitor":
            self._monitor(respond)
        elif method == protocol.SERVICE + "Terminate":
            session = protocol.decode("TerminateRequest", message).session_id
            if self._order and self._order.request.session == session:
                self._order.ended.set()
            respond([])
        else:
            raise CallError(Status.UNIMPLEMENTED, "this server has only Profile, Monitor and Terminate")
        return None

    def wait(self) -> None:
        """Lets a cancelled capture leave compiled code, in which the interpreter's exit would abort it."""
        if self._capturing and self._capturing is not threading.current_thread():
            self._capturing.join(_EXIT_WAIT_S)

    def _profile(self, request: Request, respond: Respond) -> Cancel:
        if self._order:
            raise CallError(Status.ALREADY_EXISTS, "the process is busy with another client's capture")
        order = Order(request)

        def finish(reply: Chunks | CallError) -> None:
            self._order = None
            respond(reply)

        def work() -> None:
            self._post(functools.partial(finish, _outcome(lambda: self._capture(order))))

        _start(work)
        self._order = order
        return order.cancel

    def _capture(self, order: Order) -> Chunks:
        module = load_recorder()  # exit need not wait for a build
        self._capturing = threading.current_thread()
        return list(module.capture(order))

    def _monitor(self, respond: Respond) -> None:
        """Answers once a capture could start on time. Our client asks this before it names the moment."""
        if self._is_answering:
            raise CallError(Status.ALREADY_EXISTS, "the process is busy with another client")
        if not (self._loading and self._loading.is_alive()):
            self._loading = _start(_load)
        loading = self._loading

        def finish() -> None:
            self._is_answering = False
            if loading.is_alive():
                respond(
                    CallError(Status.ALREADY_EXISTS, "the process is busy loading or building its recorder")
                )
            else:
                respond([protocol.encode("MonitorResponse", data=b"torch_ext is ready to capture.\n")])

        def work() -> None:
            loading.join(_READY_WAIT_S)
            self._post(finish)

        _start(work)
        self._is_answering = True


def _load() -> None:
    with contextlib.suppress(Exception):  # the capture meets the same error, and reports it
        load_recorder()


def _outcome(work: Callable[[], Chunks]) -> Chunks | CallError:
    # A new error, since a traceback would keep the capture's events alive.
    try:
        return work()
    except CallError as error:
        return CallError(error.status, str(error))
    except Exception as error:
        return CallError(Status.INTERNAL, f"{type(error).__name__}: {error}")


def _start(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, name="torch_ext profiler capture", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise CallError(Status.UNAVAILABLE, f"the process could not start a thread: {error}") from None
    return thread
