"""Sockets that a forked child does not keep open.

Otherwise a DataLoader worker would hold the port, and keep a dead job's connections alive.
"""

import contextlib
import os
import socket
import threading
import weakref

# A job may have restored SIGPIPE's default, with which a write to a vanished peer would kill it.
NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
_FORK_WAIT_S = 1.0  # a finalizer may run under the lock and block, and a stray socket is better than a hang

_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()
# Held while a descriptor is open but out of reach of `_open`, and across fork(), so the two never meet.
_changing = threading.RLock()


def listen(host: str, port: int) -> socket.socket:
    # One address only: falling back from IPv4 to IPv6 would hide that the port is taken.
    found = socket.getaddrinfo(
        host.strip("[]") or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
    )
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with _changing:
        return _owned(socket.create_server(address[:2], family=family))


def pair() -> list[socket.socket]:
    with _changing:
        return [_owned(sock) for sock in socket.socketpair()]


def accept(listening: socket.socket) -> socket.socket:
    """``listening`` must not block."""
    with _changing:
        sock = _owned(listening.accept()[0])
    return _tuned(sock)


def connect(host: str, port: int, timeout_s: float) -> socket.socket:
    """Not ``socket.create_connection``, which hides its socket for as long as it waits."""
    failure = OSError(f"{host} has no address")
    for family, *_, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        try:
            with contextlib.ExitStack() as on_failure:
                with _changing:
                    sock = _owned(socket.socket(family))
                on_failure.callback(close, sock)
                sock.settimeout(timeout_s)
                sock.connect(address)
                on_failure.pop_all()
            return _tuned(sock)
        except OSError as error:
            failure = error
    raise failure


def hang_up(sock: socket.socket) -> None:
    """Ends the connection, also for a thread that is blocked on it."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def close(sock: socket.socket) -> None:
    hang_up(sock)
    with _changing:
        sock.close()


def _owned(sock: socket.socket) -> socket.socket:
    _open.add(sock)
    return sock


def _tuned(sock: socket.socket) -> socket.socket:
    """A peer that vanishes without a word is noticed in about 25 seconds."""
    options = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1), (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
    options += [
        (socket.IPPROTO_TCP, getattr(socket, k), v) for k, v in _KEEPALIVE.items() if hasattr(socket, k)
    ]
    for level, option, value in options:
        with contextlib.suppress(OSError):
            sock.setsockopt(level, option, value)
    return sock


def _before_fork() -> None:
    _changing.acquire(timeout=_FORK_WAIT_S)


def _after_fork_in_parent() -> None:
    with contextlib.suppress(RuntimeError):  # the wait ran out
        _changing.release()


def _after_fork_in_child() -> None:
    global _changing
    _changing = threading.RLock()
    for sock in list(_open):
        with contextlib.suppress(OSError):
            sock.close()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
