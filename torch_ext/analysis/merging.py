"""Combines what was worked out for each rank apart."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from .finding import Finding

_MOST_OF_A_KIND = 3


def add_totals(one: pa.Table, other: pa.Table) -> pa.Table:
    """Two tables of one view, as that view would be of both sets of events."""
    both = pa.concat_tables([one, other], promote_options="permissive")
    if "rank" in both.column_names:  # each row belongs to one rank
        return both
    keys = [field.name for field in both.schema if pa.types.is_string(field.type) or field.name == "depth"]
    if "flops_per_s" in both.column_names:  # rates do not add up, but the times behind them do
        flops, rate = both["flops"].to_numpy(), both["flops_per_s"].to_numpy()
        seconds = np.divide(flops, rate, out=np.zeros(len(both)), where=rate > 0)
        both = both.drop_columns("flops_per_s").append_column("flops_per_s", pa.array(seconds))
    values = [name for name in both.column_names if name not in keys]
    sums = both.group_by(keys, use_threads=False).aggregate([(name, "sum") for name in values])
    columns = {name: sums[name] for name in keys} | {name: sums[f"{name}_sum"].to_numpy() for name in values}
    if "mean_ns" in columns:
        columns["mean_ns"] = columns["total_ns"] // np.maximum(columns["calls"], 1)
    if "flops_per_s" in columns:
        columns["flops_per_s"] = columns["flops"] / np.maximum(columns["flops_per_s"], 1e-9)
    return pa.table({name: columns[name] for name in one.column_names})


def merge_findings(by_rank: Sequence[tuple[int, Sequence[Finding]]]) -> list[Finding]:
    """Each problem once, as it is on the rank where it costs most."""
    places: dict[tuple[str, str | None, str | None], list[tuple[int, Finding]]] = {}
    found = [(rank, finding) for rank, findings in by_rank for finding in findings]
    for rank, finding in sorted(found, key=lambda pair: (-pair[1].cost_ns, -pair[1].cost_bytes)):
        places.setdefault((finding.kind, finding.line, finding.module), []).append((rank, finding))
    merged: list[Finding] = []
    for cases in places.values():
        rank, worst = cases[0]
        if sum(finding.kind == worst.kind for finding in merged) < _MOST_OF_A_KIND:
            others = len({number for number, _ in cases}) - 1
            where = f"On rank {rank}" + (f" and {others:,} more" if others else "")
            merged.append(dataclasses.replace(worst, message=f"{where}: {worst.message}"))
    return merged
