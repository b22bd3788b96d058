"""Writes Chrome traces with Kineto's categories and argument names.

Rows are joined as Arrow string columns, which is many times faster than a JSON encoder called per event.
"""

import contextlib
import gzip
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..analysis.memory import histories
from ..events import schema
from ..events.columns import Text, group, has_any, nullable, numbers, text
from ..events.metadata import Metadata
from ..events.nesting import tracks
from .files import PathLike, atomic_write

CATEGORIES = {
    "op": "cpu_op",
    "annotation": "user_annotation",
    "step": "user_annotation",
    "memory": "cpu_instant_event",
    "device": "kernel",
    "runtime": "cuda_runtime",
}
TEXT_ARGUMENTS = {"module": "Module Hierarchy", "op": "Op", "device": "Device"}
JSON_ARGUMENTS = {"shapes": "Input Dims", "dtypes": "Input type"}
NUMBER_ARGUMENTS = {
    "flops": "FLOPs",
    "bytes": "Bytes",
    "address": "Addr",
    "allocated_bytes": "Total Allocated",
}
FLAG_ARGUMENTS = {"unfinished": "Unfinished", "cut": "Cut"}
DEVICE_TYPES = {"cpu": 0, "cuda": 1, "mps": 13}  # c10::DeviceType

_BATCH_ROWS = 16_384
_DEVICE_PID = 5_000_000  # above any process id
_LANE_TID = 10_000_000
_THOUSANDTHS = pa.array([f".{n:03d}" for n in range(1000)], pa.large_string())

# A piece gives, for a slice of the rows, a string of each row's JSON; null adds nothing.
Piece = Callable[[slice], list[pa.Array | pa.Scalar]]


def export_chrome_trace(events: pa.Table, metadata: Metadata, path: PathLike) -> None:
    places, headers = _places(events, metadata)
    pieces = _pieces(events, places)
    with contextlib.ExitStack() as stack:
        file: Any = stack.enter_context(atomic_write(path))
        if os.fspath(path).lower().endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0))
        file.write(_preamble(metadata, headers).encode())
        for rows, parts in ((len(events), pieces), *_counters(events, metadata)):
            for first in range(0, rows, _BATCH_ROWS):
                file.write(
                    _joined([part for piece in parts for part in piece(slice(first, first + _BATCH_ROWS))])
                )
        file.write(b"\n]}\n")


def _preamble(metadata: Metadata, headers: list[dict[str, Any]]) -> str:
    fields: dict[str, Any] = {"schemaVersion": 1, "displayTimeUnit": "ms"}
    if metadata.rank is not None:
        fields["distributedInfo"] = {"rank": metadata.rank, "world_size": metadata.world_size}
    fields |= {"baseTimeNanoseconds": metadata.origin_unix_ns, "torch_ext": metadata.to_dict()}
    return f'{json.dumps(fields)[:-1]},\n"traceEvents": [\n' + ",\n".join(map(json.dumps, headers))


def _pid(metadata: Metadata, rank: int) -> int:
    return metadata.pid + rank - (metadata.rank or 0)


def _places(events: pa.Table, metadata: Metadata) -> tuple[Text, list[dict[str, Any]]]:
    """Each row's pid and tid as JSON, and the events that name them."""
    rank, thread, lane = (numbers(events, column) for column in ("rank", "thread", "lane"))
    kind, device = text(events, "kind"), text(events, "device")
    groups, examples = group(tracks(events), lane)
    many_ranks = len(np.unique(rank[examples])) > 1
    processes: dict[tuple[int, str | None], int] = {}
    headers, places = [], []

    def label(what: str, pid: int, tid: int, **args: str) -> None:
        headers.append({"ph": "M", "name": what, "pid": pid, "tid": tid, "ts": 0, "args": args})

    for number, row in enumerate(examples):
        key = (int(rank[row]), (device.at(row) or "device") if kind.at(row) == "device" else None)
        if key not in processes:
            processes[key] = _DEVICE_PID + len(processes) if key[1] else _pid(metadata, key[0])
            name = key[1] or metadata.host or "host"
            label("process_name", processes[key], 0, name=f"{name} (rank {key[0]})" if many_ranks else name)
        # Viewers need spans on one tid to nest, and take a tid as 32 bits.
        tid = int(thread[row]) if lane[row] == 0 and 0 <= thread[row] < _LANE_TID else _LANE_TID + number
        name = metadata.threads.get(int(thread[row])) or f"{'stream' if key[1] else 'thread'} {thread[row]}"
        label("thread_name", processes[key], tid, name=f"{name} (overlapping)" if lane[row] else name)
        places.append(f',"pid":{processes[key]},"tid":{tid},"ts":')
    first_pid = next(iter(processes.values()), metadata.pid)
    label("process_labels", first_pid, 0, labels=" ".join(metadata.all_notes()))
    return Text(groups, places), headers


def _pieces(events: pa.Table, places: Text) -> list[Piece]:
    kind, name, instant = text(events, "kind"), text(events, "name"), numbers(events, "instant")
    groups, examples = group(kind.codes, name.codes, instant.astype(np.int8))
    openings = [_opening(str(kind.at(row)), str(name.at(row)), instant[row]) for row in examples]
    # Every argument ends in a comma, and "kind" closes the object.
    pieces = [
        _looked_up(Text(groups, openings)),
        _looked_up(places),
        _microseconds(numbers(events, "start_ns")),
        _constant(',"dur":'),
        _microseconds(numbers(events, "duration_ns")),
        _constant(',"args":{'),
    ]

    def add_text(column: Text, render: Callable[[str], str]) -> None:
        if column.values:
            pieces.append(_looked_up(Text(column.codes, [render(value) for value in column.values])))

    for column, key in TEXT_ARGUMENTS.items():
        add_text(text(events, column), lambda value, key=key: f'"{key}":{json.dumps(value)},')  # type: ignore[misc]
    for column, key in JSON_ARGUMENTS.items():
        add_text(text(events, column), lambda value, key=key: f'"{key}":{json.dumps(_parsed(value))},')  # type: ignore[misc]
    add_text(text(events, "stack"), _call_stack)
    add_text(text(events, "attributes"), _attributes)
    if "memory" in kind.values:
        device = text(events, "device")
        add_text(Text(np.where(kind.among("memory"), device.codes, -1), device.values), _memory_device)
    for column, key in FLAG_ARGUMENTS.items():
        if not schema.is_default(events, column):
            add_text(Text(numbers(events, column).astype(np.int8) - 1, [key]), '"{}":true,'.format)
    for column, key in NUMBER_ARGUMENTS.items():
        if has_any(events, column):
            pieces.append(_argument(key, events[column].chunk(0)))
    if "step" in kind.values:
        pieces.append(_argument("step_num", nullable(numbers(events, "step"), kind.among("step"))))
    if has_any(events, "label"):
        pieces.append(_argument("Label", _quoted(events["label"].chunk(0))))
    add_text(kind, lambda value: f'"kind":{json.dumps(value)}}}}}')
    return pieces


def _opening(kind: str, name: str, instant: bool) -> str:
    phase = '"i","s":"t"' if instant else '"X"'
    return f',\n{{"ph":{phase},"cat":{json.dumps(CATEGORIES.get(kind, kind))},"name":{json.dumps(name)}'


def _parsed(value: str) -> Any:
    """A callback may put any text in a JSON column; what is not JSON stays text."""
    try:
        return json.loads(value, parse_constant=str)
    except (ValueError, RecursionError):
        return value


def _call_stack(stack: str) -> str:
    innermost_first = ";".join(reversed(stack.split("\n")))
    return f'"Call stack":{json.dumps(innermost_first)},'


def _attributes(value: str) -> str:
    fields = _parsed(value)
    fields = fields if isinstance(fields, dict) else {"attributes": fields}
    ours = {"kind", "step_num", "Label", "Call stack"}.union(
        *(names.values() for names in (TEXT_ARGUMENTS, JSON_ARGUMENTS, NUMBER_ARGUMENTS, FLAG_ARGUMENTS))
    )
    return "".join(
        f"{json.dumps(f'{key}_' if key in ours else key)}:{json.dumps(item)}," for key, item in fields.items()
    )


def _memory_device(device: str) -> str:
    family, _, index = device.partition(":")
    number = int(index) if index.isdecimal() else -1 if family == "cpu" else 0
    return f'"Device Type":{DEVICE_TYPES.get(family, -1)},"Device Id":{number},'


def _counters(events: pa.Table, metadata: Metadata) -> Iterator[tuple[int, list[Piece]]]:
    for device, rows, level in histories(events):
        pid = _pid(metadata, int(numbers(events, "rank")[rows[0]]))
        opening = f',\n{{"ph":"C","name":{json.dumps(f"{device} memory")},"pid":{pid},"tid":0,"ts":'
        time = _microseconds(numbers(events, "start_ns")[rows])
        value = _argument("bytes", pa.array(level), closing="}}")
        yield len(rows), [_constant(opening), time, _constant(',"args":{'), value]


def _string(value: str) -> pa.Scalar:
    return pa.scalar(value, pa.large_string())


def _constant(value: str) -> Piece:
    return lambda _: [_string(value)]


def _looked_up(column: Text) -> Piece:
    if len(column.values) == 1 and (column.codes == 0).all():
        return _constant(column.values[0])
    values = pa.array([*column.values, ""], pa.large_string())
    return lambda rows: [values.take(column.codes[rows] % len(values))]


def _microseconds(nanoseconds: np.ndarray) -> Piece:
    def piece(rows: slice) -> list[pa.Array]:
        whole, rest = np.divmod(np.abs(nanoseconds[rows]), 1000)
        parts = [pa.array(whole).cast(pa.large_string()), _THOUSANDTHS.take(rest)]
        negative = nanoseconds[rows] < 0
        return [pc.if_else(negative, _string("-"), _string("")), *parts] if negative.any() else parts

    return piece


def _argument(key: str, values: pa.Array, closing: str = ",") -> Piece:
    def piece(rows: slice) -> list[pa.Array]:
        parts = (_string(f'"{key}":'), values[rows].cast(pa.large_string()), _string(closing))
        return [pc.binary_join_element_wise(*parts, _string(""))]

    return piece


def _quoted(strings: pa.Array) -> pa.Array:
    if pc.any(pc.match_substring_regex(strings, r'[\x00-\x1f"\\]')).as_py():
        return pa.array([(value and json.dumps(value)) or None for value in strings.to_pylist()], pa.string())
    return pc.binary_join_element_wise('"', strings, '"', "")


def _joined(parts: list[pa.Array | pa.Scalar]) -> memoryview:
    lines = pc.binary_join_element_wise(*parts, _string(""), null_handling="replace")
    _, offsets, data = lines.buffers()
    return memoryview(data)[: np.frombuffer(offsets, np.int64)[len(lines)]]
