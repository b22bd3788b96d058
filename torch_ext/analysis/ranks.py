"""Splits each rank's time into computing and waiting in collectives, and finds stragglers."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..events.columns import numbers, text
from ..events.metadata import Metadata
from ..events.tree import nearest
from ..events.units import format_time
from .finding import Finding

# A backend's span lasts until the collective is complete. c10d's own ops start one, or wait for one.
_BACKEND = re.compile(r"(gloo|nccl|xccl|mpi|ucc):(?!:)")
_FRONTEND = re.compile(r"_?c10d(_functional(_autograd)?)?::|record_param_comms$")
_KERNEL = re.compile(r"nccl|rccl", re.IGNORECASE)
_LEAST_GAP = 0.1  # of the time: a smaller difference in waiting is noise
_LEAST_COLLECTIVES = 2
_MOST_STRAGGLERS = 3
_COLUMNS = ("collectives", "compute_ns", "waiting_ns", "other_ns", "total_ns", "overlapped_ns")


class RankTimes(NamedTuple):
    """Compute, waiting and other sum to the total. Overlapped is the part of compute beside a collective."""

    rank: int
    collectives: int
    compute_ns: int
    waiting_ns: int
    other_ns: int
    total_ns: int
    overlapped_ns: int
    steady_waiting_ns: int  # after the first collective, in which ranks only wait for one another to start
    steady_ns: int


def by_rank(events: pa.Table) -> pa.Table:
    return as_table(list(rank_times(events)))


def find_stragglers(events: pa.Table, metadata: Metadata) -> list[Finding]:
    rank = numbers(events, "rank")
    return stragglers(list(rank_times(events)), metadata.hosts()) if (rank != rank[:1]).any() else []


def added(times: Iterable[RankTimes]) -> list[RankTimes]:
    """One entry a rank, where a rank has several captures."""
    sums: dict[int, np.ndarray] = {}
    for own in times:
        sums[own.rank] = sums.get(own.rank, 0) + np.array(own[1:], np.int64)
    return [RankTimes(rank, *values.tolist()) for rank, values in sums.items()]


def as_table(times: Sequence[RankTimes]) -> pa.Table:
    names = ("rank", *_COLUMNS)
    return pa.table({name: pa.array([getattr(own, name) for own in times], pa.int64()) for name in names})


def rank_times(events: pa.Table) -> Iterator[RankTimes]:
    kind, name, parent = text(events, "kind"), text(events, "name"), numbers(events, "parent", -1)
    start = numbers(events, "start_ns")
    end = start + numbers(events, "duration_ns")
    on_device = kind.among("device")
    backend, kernel = name.where(_BACKEND.match) & ~on_device, name.where(_KERNEL.match) & on_device
    collective = backend | (name.where(_FRONTEND.match) & ~on_device)
    # An op around a collective may be blocked in it, so only its other children count.
    computes = kind.among("op") & (nearest(parent, collective) < 0) & ~_ancestors(parent, collective)
    rank = numbers(events, "rank")
    order = np.argsort(rank, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(rank[order])) + 1) if len(order) else ():
        if kernel[rows].any():  # the host only queues these, and it is the device that waits
            counted = talks = rows[kernel[rows]]
            works = rows[on_device[rows] & ~kernel[rows]]
        else:
            counted, talks, works = rows[backend[rows]], rows[collective[rows]], rows[computes[rows]]
        either = np.sort(np.concatenate([talks, works]))
        first, last = int(start[rows].min()), int(end[rows].max())
        steady = (int(end[counted[0]]), int(end[counted].max())) if len(counted) else (first, first)
        compute, busy, talking = (_covered(start[part], end[part]) for part in (works, either, talks))
        steady_compute, steady_busy = (
            _covered(start[part].clip(*steady), end[part].clip(*steady)) for part in (works, either)
        )
        yield RankTimes(
            rank=int(rank[rows[0]]),
            collectives=len(counted),
            compute_ns=compute,
            waiting_ns=busy - compute,
            other_ns=last - first - busy,
            total_ns=last - first,
            overlapped_ns=talking + compute - busy,
            steady_waiting_ns=steady_busy - steady_compute,
            steady_ns=steady[1] - steady[0],
        )


def stragglers(times: Sequence[RankTimes], hosts: Mapping[int, str]) -> list[Finding]:
    """A late rank finds the others there already, so it waits least. No clocks are compared."""
    ranks = [own for own in times if own.collectives >= _LEAST_COLLECTIVES and own.steady_ns]
    ranks.sort(key=_waiting_share)
    if len(ranks) < 2:
        return []
    typical = ranks[len(ranks) // 2]
    # Where ranks share cores or a network, those that wait also differ. A straggler stands apart from them.
    bar = max(_LEAST_GAP, (_waiting_share(typical) - _waiting_share(ranks[0])) / 2)
    late = [own for own in ranks if _waiting_share(typical) - _waiting_share(own) >= bar]
    return [_finding(own, typical, hosts.get(own.rank)) for own in late[:_MOST_STRAGGLERS]]


def _finding(late: RankTimes, typical: RankTimes, host: str | None) -> Finding:
    cost = round((_waiting_share(typical) - _waiting_share(late)) * typical.steady_ns)
    in_ops = late.compute_ns - typical.compute_ns > late.other_ns - typical.other_ns
    return Finding(
        "straggler",
        f"Rank {late.rank}{f' on {host}' if host else ''} is a straggler: the other ranks wait in "
        f"collectives for {_waiting_share(typical):.0%} of their time and it waits for "
        f"{_waiting_share(late):.0%}, which cost each of them {format_time(cost)}.",
        "Its extra time is in ops: give it no more work than the others, or check its hardware."
        if in_ops
        else "Its extra time is outside ops: look at its data loading, logging and other Python code.",
        cost,
    )


def _waiting_share(times: RankTimes) -> float:
    return times.steady_waiting_ns / times.steady_ns


def _ancestors(parent: np.ndarray, marked: np.ndarray) -> np.ndarray:
    found = np.zeros(len(parent), bool)
    rows = parent[marked]
    while len(rows := rows[rows >= 0]):
        rows = np.unique(rows[~found[rows]])
        found[rows] = True
        rows = parent[rows]
    return found


def _covered(start: np.ndarray, end: np.ndarray) -> int:
    """The time that at least one span covers. The spans are in order of start."""
    reached = np.maximum.accumulate(end)
    return int((reached - np.maximum(start, np.append(start[:1], reached[:-1]))).sum())
