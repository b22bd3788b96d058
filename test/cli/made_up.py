"""Profiles with known times, for the tests of the command and the page."""

import numpy as np
import pyarrow as pa

from torch_ext.events.metadata import Metadata
from torch_ext.result import from_rows

LAYERS = {f"net.{block}.{layer}": f"aten::op_{block}{layer}" for block in "ab" for layer in range(5)}
MS = 1_000_000


def training(steps=10, slower=None, noise=0.0, seed=0, size=1024, rank=None, with_steps=True, idle_ms=1):
    """Each step runs each layer, whose op takes 1 ms times ``slower`` of its name or of "all"."""
    chance, slower, rows, now = np.random.default_rng(seed), slower or {}, [], 0

    def add(kind, name, start, duration, **more):
        columns = dict.fromkeys(("module", "step", "bytes", "address", "device"))
        rows.append(columns | {"kind": kind, "name": name, "start_ns": start, "duration_ns": duration} | more)

    for step in range(steps):
        began = now
        for address, (module, op) in enumerate(LAYERS.items()):
            burst = 1 + 10 * (chance.random() < noise)
            time = int(MS * slower.get(op, 1) * slower.get("all", 1) * burst)
            add("module", module, now, time + 2000, module=module)
            add("op", op, now + 1000, time, module=module)
            add("memory", "[memory]", now + 1001, 0, module=module, bytes=size, address=address, device="cpu")
            now += time + 2000
        for address in range(len(LAYERS)):
            add("memory", "[memory]", now + address, 0, bytes=-size, address=address, device="cpu")
        now += idle_ms * MS
        if with_steps:
            add("step", f"ProfilerStep#{step}", began, now - began, step=step)
    table = pa.Table.from_pylist(rows).append_column("rank", pa.array([rank or 0] * len(rows)))
    metadata = Metadata(
        options=["with_modules", "profile_memory"], duration_ns=now, rank=rank, pid=10 + (rank or 0)
    )
    return from_rows(table, metadata)


def named(names, **metadata):
    """An op, a module, a device event and an allocation by each name."""
    rows = [
        {
            "kind": kind,
            "name": name,
            "start_ns": 100 * number + place,
            "duration_ns": 0 if kind == "memory" else 90 - 2 * place,
        }
        | {
            "module": name,
            "stack": name,
            "device": name if number < 20 else "cpu",
            "bytes": 8 if kind == "memory" else None,
        }
        for number, name in enumerate(names)
        for place, kind in enumerate(("module", "op", "device", "memory"))
    ]
    options = ["with_modules", "profile_memory", "with_stack"]
    return from_rows(pa.Table.from_pylist(rows), Metadata(options=options, **metadata))
