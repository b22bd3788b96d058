"""Sockets that a forked child does not keep open."""

import contextlib
import os
import socket
import weakref

# A job may have restored SIGPIPE's default, with which a write to a vanished peer would kill it.
NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}

_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def owned(sock: socket.socket) -> socket.socket:
    """Otherwise a DataLoader worker would hold the port, and keep a dead job's connections alive."""
    _open.add(sock)
    return sock


def connected(sock: socket.socket) -> socket.socket:
    """Readies a TCP connection. A peer that vanishes without a word is noticed in about 25 seconds."""
    options = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1), (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
    options += [
        (socket.IPPROTO_TCP, getattr(socket, k), v) for k, v in _KEEPALIVE.items() if hasattr(socket, k)
    ]
    for level, option, value in options:
        with contextlib.suppress(OSError):
            sock.setsockopt(level, option, value)
    return owned(sock)


def hang_up(sock: socket.socket) -> None:
    """Ends the connection, also for a thread that is blocked on it."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def _close_in_child() -> None:
    for sock in list(_open):
        with contextlib.suppress(OSError):
            sock.close()


os.register_at_fork(after_in_child=_close_in_child)
