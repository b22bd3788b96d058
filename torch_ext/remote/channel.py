"""The client's side of one connection: blocking gRPC calls, one at a time."""

from urllib.parse import unquote

import h2.connection
import h2.events
import h2.exceptions
from h2.settings import SettingCodes

from . import protocol, sockets
from .protocol import CallError, Status

_WINDOW_BYTES = 2**24
_FRAME_BYTES = 2**20
_SETTINGS = b"\4"  # the type of a server's first frame, in its fourth byte


class Channel:
    """Raises OSError for a connection that fails, and CallError for an answer that is not a reply."""

    def __init__(self, host: str, port: int, timeout_s: float) -> None:
        self._authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._socket = sockets.connect(host, port, timeout_s)
        self._greeting = b""
        self._http = h2.connection.H2Connection()
        self._http.initiate_connection()
        self._http.update_settings(
            {SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW_BYTES, SettingCodes.MAX_FRAME_SIZE: _FRAME_BYTES}
        )
        self._http.max_inbound_frame_size = _FRAME_BYTES  # a large frame may come with the acknowledgement
        self._http.increment_flow_control_window(_WINDOW_BYTES)

    def call(self, method: str, message: bytes, silence_s: float) -> memoryview:
        self._socket.settimeout(silence_s)
        try:
            return self._call(method, message)
        except TimeoutError:
            raise TimeoutError(f"no answer in {silence_s:.0f} s") from None
        except h2.exceptions.H2Error as error:
            raise CallError(Status.UNKNOWN, f"this is not a profiler server: {error}") from None

    def hang_up(self) -> None:
        """May be called from any thread."""
        sockets.hang_up(self._socket)

    def close(self) -> None:
        sockets.close(self._socket)

    def _call(self, method: str, message: bytes) -> memoryview:
        stream = self._http.get_next_available_stream_id()
        request = {":method": "POST", ":scheme": "http", ":authority": self._authority}
        request |= {":path": protocol.SERVICE + method, "content-type": "application/grpc", "te": "trailers"}
        self._http.send_headers(stream, list(request.items()))
        self._http.send_data(stream, protocol.prefix(len(message)) + message, end_stream=True)
        body, headers = bytearray(), dict[bytes, bytes]()
        while True:
            for event in self._next_events():
                if isinstance(event, h2.events.ConnectionTerminated):
                    raise ConnectionError("the server closed the connection")
                if getattr(event, "stream_id", None) != stream:
                    continue
                if isinstance(event, h2.events.DataReceived):
                    body += event.data
                    protocol.check_size(body, protocol.MAX_REPLY_BYTES)
                    self._http.acknowledge_received_data(event.flow_controlled_length, stream)
                elif isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
                    headers.update(event.headers)
                elif isinstance(event, h2.events.StreamEnded):
                    return _reply(headers, body)
                elif isinstance(event, h2.events.StreamReset):
                    raise ConnectionError("the server ended the call")

    def _next_events(self) -> list[h2.events.Event]:
        if outgoing := self._http.data_to_send():
            self._socket.sendall(outgoing, sockets.NO_SIGNAL)
        data = self._socket.recv(_FRAME_BYTES)
        if not data:
            raise ConnectionError("the server closed the connection")
        self._greeting += data[: 4 - len(self._greeting)]
        if self._greeting[3:] not in (b"", _SETTINGS):
            raise CallError(Status.UNKNOWN, "this is not a profiler server: it does not speak HTTP/2")
        return self._http.receive_data(data)


def _reply(headers: dict[bytes, bytes], body: bytearray) -> memoryview:
    status = headers.get(b"grpc-status", b"")
    if not status.isdigit() or len(status) > 2:
        raise CallError(Status.UNKNOWN, "this is not a profiler server: its answer is not gRPC")
    if int(status) != Status.OK:
        message = unquote(headers.get(b"grpc-message", b"").decode("ascii", "replace"))
        raise CallError(int(status), message or f"gRPC status {int(status)}")
    return protocol.unframed(body)
