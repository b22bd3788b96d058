"""Decodes an ETDump, and pairs the two events that the runtime writes for each kernel."""

from typing import NamedTuple

import numpy as np

from ..events.columns import Text
from ..formats.identify import identify
from ._flatbuffer import DamagedError, Tables

# INNER is an op inside a delegate. CONTROL is a jump, a move or a free. OTHER is the app's own span.
RUN, KERNEL, DELEGATE, INNER, CONTROL, LOAD, OTHER = range(7)
TRACER_REMEDY = (
    "Build the runtime with -DEXECUTORCH_ENABLE_EVENT_TRACER=ON -DEXECUTORCH_BUILD_DEVTOOLS=ON; "
    "the Python wheel has the tracer from executorch 1.5.1 on."
)
_COPY_AGAIN = "Let the app finish writing it, and copy it from the device again in binary mode (adb pull)."
_KERNEL_PREFIX = "native_call_"
_LATEST_TICK = 2**61

# Places of fields in ExecuTorch's etdump_schema_flatcc.fbs.
_DUMP_RUN_DATA, _RUN_EVENTS, _EVENT_PROFILE = 1, 3, 0
_NAME, _INSTRUCTION, _DELEGATE_NUMBER, _DELEGATE_TEXT, _START, _END = 0, 2, 3, 4, 6, 7


class Dump(NamedTuple):
    """A value for each event, in the order in which they ended."""

    role: np.ndarray
    name: Text  # null for a kernel that did not give its name
    block: np.ndarray  # the runtime begins a block for each run
    instruction: np.ndarray  # -1 for what is no instruction's
    start: np.ndarray  # in ticks
    end: np.ndarray

    def take(self, rows: np.ndarray) -> "Dump":
        numbers = (self.block, self.instruction, self.start, self.end)
        return Dump(self.role[rows], self.name.take(rows), *(column[rows] for column in numbers))


def read_dump(data: bytes, label: str) -> Dump:
    root = _find_root(data, label)
    try:
        dump = _decode(Tables.root(data, root))
    except DamagedError as error:
        raise ValueError(f"{label} is truncated or damaged: {error}. {_COPY_AGAIN}") from None
    if len(dump.role) == 0:
        raise ValueError(
            f"{label} holds no timed events: either no method ran, or the runtime was built without its "
            f"event tracer. {TRACER_REMEDY}"
        )
    return _without_wrappers(dump)


def _find_root(data: bytes, label: str) -> int:
    if data[4:8] == b"ED00":  # as ExecuTorch's Python serializer writes it
        return 0
    if data[8:12] == b"ED00":  # as the runtime does: after its length
        whole = 4 + int.from_bytes(data[:4], "little")
        if len(data) < whole:
            raise ValueError(f"{label} is truncated: it has {len(data):,} of {whole:,} bytes. {_COPY_AGAIN}")
        return 4
    if len(data) < 12:
        raise ValueError(
            f"{label} is empty or truncated: it has {len(data)} bytes. {_COPY_AGAIN} "
            f"A runtime without the event tracer writes nothing. {TRACER_REMEDY}"
        )
    raise ValueError(
        f"{label} is not an ETDump: it is {identify(data)}. Pass the file that the runtime wrote."
    )


def _decode(root: Tables) -> Dump:
    _, blocks = root.table_lists(_DUMP_RUN_DATA)
    block, entries = blocks.table_lists(_RUN_EVENTS)
    timed, events = entries.tables(_EVENT_PROFILE)
    name, inner_name = events.strings(_NAME), events.strings(_DELEGATE_TEXT)
    number = events.scalars(_DELEGATE_NUMBER, np.int32, -1)
    numbered = np.flatnonzero((number != -1) & (inner_name.codes < 0))
    distinct, codes = np.unique(number[numbered], return_inverse=True)
    inner_name = inner_name.overlaid(numbered, Text(codes, [str(value) for value in distinct.tolist()]))
    inner = np.flatnonzero(inner_name.codes >= 0)

    role = np.full(len(events), OTHER)
    role[name.among("Method::execute")] = RUN
    role[name.among("DELEGATE_CALL")] = DELEGATE
    role[name.where(lambda value: value == "OPERATOR_CALL" or value.startswith(_KERNEL_PREFIX))] = KERNEL
    role[name.among("JF_CALL", "MOVE_CALL", "FREE_CALL")] = CONTROL
    role[name.where(lambda value: value.startswith(("Program::", "Method::init")))] = LOAD
    role[inner] = INNER
    # Method::execute and Method::init carry the number of the first instruction, which is not theirs.
    instruction = np.where(np.isin(role, (RUN, LOAD, OTHER)), -1, events.scalars(_INSTRUCTION, np.int32, -1))
    start, end = _unwrapped(events.scalars(_START, np.int64), events.scalars(_END, np.int64), role != INNER)
    return Dump(role, name.overlaid(inner, inner_name.take(inner)), block[timed], instruction, start, end)


def _unwrapped(start: np.ndarray, end: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Undoes the overflow of a microcontroller's 32-bit counter. ``own`` marks the runtime's own readings."""
    if len(end) and max(start.max(), end.max()) < 2**32:
        duration = (end - start) % 2**32
        wraps = np.zeros(len(end), np.int64)
        wraps[own] = np.diff(end[own], prepend=0) < -(2**31)
        end = end + (np.cumsum(wraps) << 32)
        start = end - duration
    if ((end < start) | (start < -(2**32)) | (end > _LATEST_TICK))[own].any():
        raise DamagedError("an event has impossible times")
    return start, end


def _without_wrappers(dump: Dump) -> Dump:
    """Drops each OPERATOR_CALL that holds a named event. One around a custom kernel holds none, and stays."""
    kernels = np.flatnonzero(dump.role == KERNEL)
    is_wrapper = dump.name.among("OPERATOR_CALL")
    before, after = kernels[:-1], kernels[1:]
    same = (dump.instruction[before] == dump.instruction[after]) & (dump.block[before] == dump.block[after])
    kept = np.ones(len(dump.role), bool)
    kept[after[same & is_wrapper[after] & ~is_wrapper[before]]] = False
    name = dump.name.map(
        lambda value: None if value == "OPERATOR_CALL" else value.removeprefix(_KERNEL_PREFIX)
    )
    return dump._replace(name=name).take(np.flatnonzero(kept))
