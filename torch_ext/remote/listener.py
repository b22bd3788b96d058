"""The server's one thread, which moves bytes between sockets and connections. Idle, it is asleep."""

import contextlib
import logging
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from . import sockets
from .connection import Connection
from .service import Service

MAX_CONNECTIONS = 32
SILENCE_S = 60.0
_READ_BYTES = 2**14  # few enough that h2 is soon done with any of them


@dataclass
class _Peer:
    connection: Connection
    unsent: memoryview = field(default_factory=lambda: memoryview(b""))
    active: float = field(default_factory=time.monotonic)


class Listener:
    def __init__(self, host: str, port: int) -> None:
        self._socket = sockets.listen(host, port)
        self.port: int = self._socket.getsockname()[1]
        self._bell, self._ringer = sockets.pair()
        for sock in (self._socket, self._bell, self._ringer):
            sock.setblocking(False)
        self._posted: deque[Callable[[], None]] = deque()
        self._peers: dict[socket.socket, _Peer] = {}
        self._stopping = False
        self._service = Service(self._post)
        self._thread = threading.Thread(target=self._run, name="torch_ext profiler server", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Frees the port and drops any capture. The garbage collector may call this, on any thread."""
        if not self._thread.is_alive():  # as in a forked child
            return
        self._stopping = True
        self._ring()
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=5)
            self._service.wait()

    def _post(self, action: Callable[[], None]) -> None:
        self._posted.append(action)
        self._ring()

    def _ring(self) -> None:
        with contextlib.suppress(OSError):
            self._ringer.send(b"!", sockets.NO_SIGNAL)

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._turn()
        finally:
            for sock in list(self._peers):
                self._close(sock)
            for sock in (self._socket, self._bell, self._ringer):
                sockets.close(sock)

    def _turn(self) -> None:
        with selectors.PollSelector() as selector:  # unlike epoll's, its state is not shared with forks
            selector.register(self._socket, selectors.EVENT_READ)
            selector.register(self._bell, selectors.EVENT_READ)
            for sock, peer in self._peers.items():
                # A client that does not read is not read from either, so nothing piles up.
                selector.register(sock, selectors.EVENT_WRITE if peer.unsent else selectors.EVENT_READ)
            ready = {key.fileobj for key, _ in selector.select(SILENCE_S / 4 if self._peers else None)}
        if self._bell in ready:
            self._bell.recv(4096)
        while self._posted:
            self._posted.popleft()()
        for sock, peer in list(self._peers.items()):
            try:
                self._exchange(sock, peer, sock in ready)
            except OSError:
                self._close(sock)
            except Exception:
                logging.getLogger(__package__).exception("The profiler server dropped a connection.")
                self._close(sock)
        if self._socket in ready:
            self._accept()

    def _exchange(self, sock: socket.socket, peer: _Peer, is_ready: bool) -> None:
        connection = peer.connection
        if is_ready or connection.is_waiting:
            peer.active = time.monotonic()
        with contextlib.suppress(BlockingIOError):
            if is_ready and not peer.unsent:
                if not (data := sock.recv(_READ_BYTES)):
                    return self._close(sock)
                connection.receive(data)
            if unsent := peer.unsent or memoryview(connection.outgoing()):
                peer.unsent = unsent
                peer.unsent = unsent[sock.send(unsent, sockets.NO_SIGNAL) :] or memoryview(
                    connection.outgoing()
                )
        if connection.closed or time.monotonic() - peer.active > SILENCE_S:
            self._close(sock)

    def _accept(self) -> None:
        try:
            sock = sockets.accept(self._socket)
        except OSError:  # out of file descriptors, perhaps, and then the socket stays readable
            return time.sleep(0.05)
        sock.setblocking(False)
        if len(self._peers) >= MAX_CONNECTIONS:
            self._close(
                min(self._peers, key=lambda s: (self._peers[s].connection.is_waiting, self._peers[s].active))
            )
        connection = Connection(self._service.begin)
        self._peers[sock] = _Peer(connection, memoryview(connection.outgoing()))

    def _close(self, sock: socket.socket) -> None:
        self._peers.pop(sock).connection.close()
        sockets.close(sock)
