"""One capture from several hosts at the same moment."""

import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..formats.logdir import PROFILE_SUFFIX, XSPACE_SUFFIX, file_name
from . import protocol
from .channel import Channel
from .protocol import CallError, Request, Status

CONNECT_S = 5.0
READY_S = 8.0
FINISH_S = 120.0  # the silence allowed after a capture, while the server encodes it
_LEAD_MS = 30  # time for the request to reach every host before the start
# The names in a reply only choose among these. They never become part of a path.
_SUFFIXES = {protocol.XSPACE_TOOL.encode(): XSPACE_SUFFIX, protocol.PROFILE_TOOL.encode(): PROFILE_SUFFIX}


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = re.fullmatch(r"(?:grpc://)?(?:\[([\w:.%]+)\]|([\w.-]+)):(\d{1,5})", text.strip(), re.ASCII)
        if not match or not 0 < int(match[3]) <= 65535:
            raise ValueError(f"{text.strip()!r} is not an address such as localhost:9012")
        return cls(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Failure(NamedTuple):
    reason: str  # unreachable, busy, idle or failed
    detail: str


class Attempt:
    """Has a thread for each host, so that none waits for another's reply."""

    def __init__(
        self,
        addresses: Sequence[Address],
        request: Request,
        delay_ms: int,
        save: Callable[[str, bytes], None],
    ) -> None:
        self._addresses, self._request, self._delay_ms, self._save = addresses, request, delay_ms, save
        self._all_ready = threading.Barrier(len(addresses), action=self._choose_start)
        self._channels: list[Channel] = []
        self._failures: dict[Address, Failure] = {}

    def run(self) -> dict[Address, Failure]:
        """Saves what each host sends, and gives the hosts that sent nothing."""
        threads = [threading.Thread(target=self._try, args=(each,), daemon=True) for each in self._addresses]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        finally:  # after Ctrl-C, hanging up ends the captures
            self._all_ready.abort()
            for channel in list(self._channels):
                channel.socket.hang_up()
        return self._failures

    def _choose_start(self) -> None:
        lead_ms = self._delay_ms + _LEAD_MS + len(self._addresses)
        self._request = self._request._replace(start_unix_ns=time.time_ns() + lead_ms * 1_000_000)

    def _try(self, address: Address) -> None:
        channel = None
        try:
            try:
                self._channels.append(channel := Channel(*address, CONNECT_S))
                _wait_until_ready(channel)
            finally:
                self._all_ready.wait()
            silence_s = (self._delay_ms + self._request.duration_ms) / 1000 + FINISH_S
            reply = channel.call("Profile", protocol.write_request(self._request), silence_s)
            failure = self._keep(address, reply)
        except Exception as error:
            failure = _failure(error)
        finally:
            if channel:
                channel.close()
        if failure:
            self._failures[address] = failure

    def _keep(self, address: Address, reply: memoryview) -> Failure | None:
        response = protocol.decode("ProfileResponse", reply)
        if response.empty_trace:
            return Failure("idle", f"nothing to record happened in {self._request.duration_ms:,} ms")
        tools = {_SUFFIXES[tool.name]: tool for tool in response.tool_data if tool.name in _SUFFIXES}
        if not tools:
            return Failure("failed", "the reply holds no profile")
        try:
            for suffix, tool in tools.items():
                self._save(f"{file_name(address.host)}_{address.port}{suffix}", tool.data)
        except Exception as error:  # each kind of storage has errors of its own
            return Failure("failed", f"its profile could not be written: {error}")
        return None


def _wait_until_ready(channel: Channel) -> None:
    try:
        channel.call("Monitor", b"", READY_S)
    except CallError as error:
        if error.status != Status.UNIMPLEMENTED:  # other servers need no warning
            raise


def _failure(error: Exception) -> Failure:
    if isinstance(error, OSError):
        return Failure("unreachable", error.strerror or str(error))
    if isinstance(error, CallError):
        reasons: dict[int, str] = {Status.ALREADY_EXISTS: "busy", Status.UNAVAILABLE: "unreachable"}
        return Failure(reasons.get(error.status, "failed"), str(error))
    return Failure("failed", f"{type(error).__name__}: {error}")
