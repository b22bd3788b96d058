"""The server's side of one HTTP/2 connection. It has no socket: bytes go in, and bytes come out."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import quote

import h2.config
import h2.connection
import h2.events
import h2.exceptions
from h2.settings import SettingCodes

from . import protocol
from .protocol import CallError, Chunks, Status

Respond = Callable[[Chunks | CallError], None]
Cancel = Callable[[], None]
# Starts a call, or raises CallError. It responds then or later, on the connection's thread.
Begin = Callable[[str, bytes, Respond], Cancel | None]

_MAX_STREAMS = 8
_BATCH_BYTES = 2**20
_HEADERS = [(":status", "200"), ("content-type", "application/grpc")]


@dataclass
class _Call:
    method: str
    body: bytearray = field(default_factory=bytearray)
    cancel: Cancel | None = None
    reply: deque[memoryview] | None = None


class Connection:
    def __init__(self, begin: Begin) -> None:
        self._begin = begin
        self._calls: dict[int, _Call] = {}
        self.closed = False
        self._http = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        self._http.initiate_connection()
        self._http.update_settings({SettingCodes.MAX_CONCURRENT_STREAMS: _MAX_STREAMS})

    @property
    def is_waiting(self) -> bool:
        """Whether the client is waiting for us, and so has a reason to be silent."""
        return any(call.cancel for call in self._calls.values())

    def receive(self, data: bytes) -> None:
        if self.closed:
            return
        try:
            events = self._http.receive_data(data)
        except Exception:  # h2 and hpack raise more than their own errors for bytes that are not HTTP/2
            return self.close()
        for event in events:
            # h2 has read all of the data already, and a later frame may have ended this stream.
            with contextlib.suppress(h2.exceptions.ProtocolError):
                self._handle(event)

    def outgoing(self) -> bytes:
        """The next bytes to send, as far as the client has room for them."""
        for stream, call in list(self._calls.items()):
            if call.reply is not None:
                try:
                    self._send_some(stream, call.reply)
                except h2.exceptions.ProtocolError:
                    self._drop(stream)
        return self._http.data_to_send()

    def close(self) -> None:
        self.closed = True
        for stream in list(self._calls):
            self._drop(stream)

    def _handle(self, event: h2.events.Event) -> None:
        if isinstance(event, h2.events.RequestReceived):
            self._open(event.stream_id, dict(event.headers))
        elif isinstance(event, h2.events.DataReceived):
            self._http.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            self._read(event.stream_id, event.data)
        elif isinstance(event, h2.events.StreamEnded):
            self._start(event.stream_id)
        elif isinstance(event, h2.events.StreamReset):
            self._drop(event.stream_id)
        elif isinstance(event, h2.events.ConnectionTerminated):
            self.close()

    def _open(self, stream: int, headers: dict[bytes, bytes]) -> None:
        if len(self._calls) >= _MAX_STREAMS:
            self._refuse(stream, CallError(Status.RESOURCE_EXHAUSTED, "too many calls at once"))
        elif not headers.get(b"content-type", b"").startswith(b"application/grpc"):
            self._http.send_headers(stream, [(":status", "415")], end_stream=True)
        else:
            self._calls[stream] = _Call(headers.get(b":path", b"").decode("ascii", "replace"))

    def _read(self, stream: int, data: bytes) -> None:
        if call := self._calls.get(stream):
            call.body += data
            try:
                protocol.check_size(call.body, protocol.MAX_REQUEST_BYTES)
            except CallError as error:
                self._refuse(stream, error)

    def _start(self, stream: int) -> None:
        if call := self._calls.get(stream):
            try:
                message = bytes(protocol.unframed(call.body))
                call.cancel = self._begin(call.method, message, functools.partial(self._respond, stream))
            except CallError as error:
                self._refuse(stream, error)

    def _respond(self, stream: int, reply: Chunks | CallError) -> None:
        if call := self._calls.get(stream):
            call.cancel = None
            try:
                if isinstance(reply, CallError):
                    return self._refuse(stream, reply)
                self._http.send_headers(stream, _HEADERS)
                call.reply = deque(
                    memoryview(chunk) for chunk in [protocol.prefix(sum(map(len, reply))), *reply]
                )
            except h2.exceptions.ProtocolError:
                self._drop(stream)

    def _refuse(self, stream: int, error: CallError) -> None:
        self._drop(stream)
        message = quote(str(error)[:1000], safe=" ,:()'", errors="replace").strip()
        status = [("grpc-status", str(int(error.status))), ("grpc-message", message)]
        self._http.send_headers(stream, _HEADERS + status, end_stream=True)

    def _send_some(self, stream: int, reply: deque[memoryview]) -> None:
        room = min(self._http.local_flow_control_window(stream), _BATCH_BYTES)
        while reply and room > 0:
            size = min(room, self._http.max_outbound_frame_size, len(reply[0]))
            if size:
                self._http.send_data(stream, bytes(reply[0][:size]))
            reply[0], room = reply[0][size:], room - size
            if not reply[0]:
                reply.popleft()
        if not reply:
            self._http.send_headers(stream, [("grpc-status", "0")], end_stream=True)
            self._drop(stream)

    def _drop(self, stream: int) -> None:
        call = self._calls.pop(stream, None)
        if call and call.cancel:
            call.cancel()
