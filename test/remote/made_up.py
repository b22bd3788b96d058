"""Profiles with round times, for tests that assert exact values."""

import json

import pyarrow as pa

from torch_ext.events.metadata import Metadata
from torch_ext.result import from_rows

MS = 1_000_000
ORIGIN = 1_700_000_000 * 10**9


def row(kind, name, start_ms, duration_ms, **more):
    times = {"start_ns": round(start_ms * MS), "duration_ns": round(duration_ms * MS)}
    return {"kind": kind, "name": name, **times, "thread": 1, **more}


def profile_of(rows, **fields):
    names = dict.fromkeys(name for one in rows for name in one)
    table = pa.table({name: [one.get(name) for one in rows] for name in names})
    end = max(one["start_ns"] + one["duration_ns"] for one in rows)
    usual = {"host": "node", "pid": 7, "origin_unix_ns": ORIGIN, "duration_ns": end}
    if fields.get("rank"):
        table = table.append_column("rank", pa.array([fields["rank"]] * len(table)))
    return from_rows(table, Metadata(**usual | fields))


def training(steps=4, **fields):
    """Steps 10, 11, ... of 10 ms: 2 of input, 3 of addmm, and 4 of mm on another thread."""
    rows = []
    for count in range(steps):
        at = 10 * count
        block = {"instant": True, "device": "cpu", "address": 4096}
        size = (count + 1) * 2**20
        rows += [
            row("step", "train", at, 10, step=10 + count),
            row("annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", at, 2),
            row("module", "model.fc1", at + 2, 3, module="model.fc1"),
            row("op", "aten::addmm", at + 2, 3, module="model.fc1", shapes=json.dumps([[8, count % 2]])),
            row("op", "aten::copy_", at + 2.5, 1, module="model.fc1", line="train.py(3): f", flops=1000),
            row("memory", "[memory]", at + 4, 0, module="model.fc1", bytes=size, **block),
            row("memory", "[memory]", at + 9, 0, bytes=-size, **block),
            row("op", "aten::mm", at + 5, 4, thread=2),
            row("device", "addmm", at + 3, 2.5, device="mps", op="aten::addmm", label=f"addmm {count}"),
        ]
    options = ["with_modules", "profile_memory", "record_shapes", "with_stack"]
    return profile_of(rows, **{"options": options, "threads": {1: "MainThread"}} | fields)
