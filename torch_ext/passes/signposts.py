"""Gives each mps op a row on the device's track, labelled as torch labels its signposts."""

import string

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..events import schema
from ..events.columns import Text, group, has_any, numbers, ordinals, put, tensors_of, text

_SHORT_DTYPES = {"bool": "b8", "bfloat16": "bf16", "complex32": "c16", "complex64": "c32"}


def add_device_rows(rows: pa.Table, mode: str) -> pa.Table:
    """A span for each op in mode ``interval``, and an instant at its end in mode ``event``."""
    if not mode or has_any(rows, "label"):  # a trace that we exported has these rows already
        return rows
    ops = schema.take(
        rows, np.flatnonzero(text(rows, "kind").among("op") & text(rows, "device").among("mps"))
    )
    if len(ops) == 0:
        return rows
    spans = put(ops, kind=Text.repeated("device", len(ops)), op=text(ops, "name"), label=_labels(ops))
    spans = put(spans, launch_thread=numbers(ops, "thread").copy(), queued_ns=np.zeros(len(ops), np.int64))
    spans = schema.conform(spans.drop_columns(["sequence", "attributes"]))
    end = numbers(ops, "start_ns") + numbers(ops, "duration_ns")
    instants = put(spans, start_ns=end, duration_ns=np.zeros_like(end), instant=np.ones(len(ops), bool))
    instants = put(instants, queued_ns=numbers(ops, "duration_ns"))
    tables = {"interval": spans, "event": schema.take(instants, np.flatnonzero(~numbers(ops, "unfinished")))}
    return schema.concatenate(rows, *(table for name, table in tables.items() if name in mode.split(",")))


def _labels(ops: pa.Table) -> pa.Array:
    """The id numbers an op with its inputs' types, for which Metal keeps a graph. The run counts uses."""
    name, shapes, dtypes = (text(ops, column) for column in ("name", "shapes", "dtypes"))
    groups, examples = group(name.codes, shapes.codes, dtypes.codes)
    prefixes = [
        f"{':'.join([str(name.at(row)), *_tensors(shapes.at(row), dtypes.at(row))])} (id=G{number + 1}, run="
        for number, row in enumerate(examples)
    ]
    return pc.binary_join_element_wise(
        pa.array(prefixes).take(groups), pa.array(ordinals(groups) + 1).cast(pa.string()), ")", ""
    )


def _tensors(shapes: str | None, dtypes: str | None) -> list[str]:
    tensors = tensors_of(shapes, dtypes) or []

    def short(dtype: str) -> str:
        return _SHORT_DTYPES.get(dtype) or dtype[0] + dtype.lstrip(string.ascii_lowercase)

    return [f"{short(dtype)}[{','.join(map(str, shape))}]" for dtype, shape in tensors]
