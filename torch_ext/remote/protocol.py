"""The profiler service: its messages and its limits."""

import enum
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from .. import _forks

SERVICE = "/tensorflow.ProfilerService/"
WHERE = "/torch_ext.Job/Where"  # our own call, whose messages are the JSON of whereabouts.py
XSPACE_TOOL = "xplane.pb"
PROFILE_TOOL = "parquet"

MAX_DURATION_MS = 600_000
MAX_DELAY_MS = 600_000
MAX_REQUEST_BYTES = 2**16
MAX_REPLY_BYTES = 2**31 - 1

Chunks = Sequence[bytes | memoryview]

# Only the fields that we use. A reader skips the rest.
_FIELDS = {
    "ProfileOptions": {
        "host_tracer_level": (2, "uint32"),
        "device_tracer_level": (3, "uint32"),
        "version": (5, "uint32"),
        "start_timestamp_ns": (8, "uint64"),
        "duration_ms": (9, "uint64"),
    },
    "ProfileRequest": {
        "duration_ms": (1, "uint64"),
        "opts": (4, "ProfileOptions"),
        "session_id": (6, "bytes"),
    },
    "ProfileToolData": {"name": (1, "bytes"), "data": (2, "bytes")},
    "ProfileResponse": {"tool_data": (6, "repeated ProfileToolData"), "empty_trace": (7, "bool")},
    "TerminateRequest": {"session_id": (1, "bytes")},
    "MonitorResponse": {"data": (1, "bytes")},
}


class Status(enum.IntEnum):
    OK = 0
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    ALREADY_EXISTS = 6  # busy
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14


class CallError(Exception):
    """A call that ends with a status other than OK."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def refusal(reason: str) -> CallError:
    """An error that another try would meet again."""
    return CallError(Status.UNKNOWN, reason)


class Request(NamedTuple):
    duration_ms: int
    start_unix_ns: int
    host_level: int
    device_level: int
    session: bytes = b""


class Order:
    """A request, and the two ways in which another thread ends it early."""

    def __init__(self, request: Request) -> None:
        self.request, self.ended, self.cancelled = request, threading.Event(), False

    def wait(self, seconds: float) -> bool:
        """Whether it was ended before the time was up."""
        with _forks.allowed():
            return self.ended.wait(seconds)

    def cancel(self) -> None:
        self.cancelled = True
        self.ended.set()


def _message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="profiler.proto", syntax="proto3")
    for name, fields in _FIELDS.items():
        message = file.message_type.add(name=name)
        for field_name, (number, declaration) in fields.items():
            repeated, _, kind = declaration.rpartition(" ")
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            if kind in _FIELDS:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()  # our own, so that nothing clashes with TensorFlow's in the job
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _FIELDS}


_CLASSES = _message_classes()


def encode(kind: str, **fields: object) -> bytes:
    return bytes(_CLASSES[kind](**fields).SerializeToString())


def decode(kind: str, data: bytes | memoryview) -> Any:
    try:
        return _CLASSES[kind].FromString(data)
    except DecodeError:
        raise CallError(Status.INVALID_ARGUMENT, f"the message is not a {kind}") from None


def write_request(request: Request) -> bytes:
    options = {
        "version": 1,
        "host_tracer_level": request.host_level,
        "device_tracer_level": request.device_level,
        "start_timestamp_ns": request.start_unix_ns,
        "duration_ms": request.duration_ms,
    }
    return encode("ProfileRequest", duration_ms=request.duration_ms, opts=options, session_id=request.session)


def read_request(data: bytes | memoryview, now_ns: int) -> Request:
    """A request within the limits, or a CallError. The paths and names in it are never read."""
    message = decode("ProfileRequest", data)
    options = message.opts
    duration_ms = options.duration_ms or message.duration_ms
    if not 1 <= duration_ms <= MAX_DURATION_MS:
        raise CallError(
            Status.INVALID_ARGUMENT, f"the duration must be 1 to {MAX_DURATION_MS:,} ms, not {duration_ms:,}"
        )
    delay_ms = (options.start_timestamp_ns - now_ns) // 1_000_000
    if delay_ms > MAX_DELAY_MS + 1000:  # a client starts a moment after its delay
        raise CallError(
            Status.INVALID_ARGUMENT,
            f"the start is {delay_ms:,} ms away by this host's clock, and the limit is {MAX_DELAY_MS:,} ms",
        )
    # Options with no version are unset, whatever their zeros say.
    host, device = (options.host_tracer_level, options.device_tracer_level) if options.version else (2, 1)
    start = options.start_timestamp_ns or now_ns
    return Request(duration_ms, start, min(max(host, 1), 3), min(device, 1), message.session_id)
