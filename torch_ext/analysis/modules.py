"""Totals by module, as a tree."""

import numpy as np
import pyarrow as pa

from ..events.columns import sum_by, text
from .totals import Sums, with_rate


def by_module(events: pa.Table) -> pa.Table:
    """A row for each module and each container above one. All but calls and self time include children."""
    kind, module = text(events, "kind"), text(events, "module")
    sums = Sums(events, module.codes, len(module.values) + 1)  # rows of no module go last
    host = ~kind.among("device")
    self_ns = sums.of("self_ns", host)
    backward_ns = sums.of("self_ns", host & text(events, "phase").among("backward"))
    own = {"calls": sums.count(kind.among("module")), "self_ns": self_ns}
    rolled = {"forward_ns": self_ns - backward_ns, "backward_ns": backward_ns, "total_ns": self_ns}
    costs = sums.costs(kind)

    used = np.flatnonzero(sums.count(module.codes >= 0))
    nodes: dict[str, int] = {}
    links = [
        (code, nodes.setdefault(path, len(nodes)))
        for code in used.tolist()
        for path in lineage(module.values[code])
    ]
    below, above = np.array(links, np.int64).reshape(-1, 2).T
    itself = np.array([nodes[module.values[code]] for code in used.tolist()], np.int64)
    own = {name: sum_by(itself, values[used], len(nodes)) for name, values in own.items()}
    rolled, costs = (
        {name: sum_by(above, values[below], len(nodes)) for name, values in part.items()}
        for part in (rolled, costs)
    )
    columns = own | rolled
    return pa.table(
        {
            "module": pa.array(list(nodes), pa.string()),
            "depth": pa.array([path.count(".") for path in nodes], pa.int64()),
            **{name: columns[name] for name in ("calls", "forward_ns", "backward_ns", "self_ns", "total_ns")},
            **with_rate(costs),
        }
    )


def lineage(path: str) -> list[str]:
    """``a.b.c`` gives ``a``, ``a.b`` and ``a.b.c``."""
    parts = path.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def in_tree_order(totals: pa.Table) -> pa.Table:
    """Puts each module after its parent, and keeps the order of siblings."""
    paths = totals["module"].to_pylist()
    place = {path: row for row, path in enumerate(paths)}
    order = sorted(range(len(paths)), key=lambda row: [place[path] for path in lineage(paths[row])])
    return totals.take(pa.array(order, pa.int64()))
