from collections.abc import Sequence

import numpy as np

from ...events.metadata import Metadata
from ...events.units import format_time
from ..finding import MOST_OF_A_KIND, Check, Finding
from ..ranks import LEAST_COLLECTIVES, RankTimes, rank_times

_LEAST_GAP = 0.1  # of the time: a smaller difference in waiting is noise


def _judge(clues: Sequence[tuple[int | None, RankTimes]], metadata: Metadata) -> list[Finding]:
    """A late rank finds the others there already, so it waits least. No clocks are compared."""
    sums: dict[int, np.ndarray] = {}
    for _, own in clues:  # a rank may have several captures
        sums[own.rank] = sums.get(own.rank, 0) + np.array(own[1:], np.int64)
    times = [RankTimes(rank, *values.tolist()) for rank, values in sums.items()]
    ranks = [own for own in times if own.collectives >= LEAST_COLLECTIVES and own.steady_ns]
    ranks.sort(key=_waiting_share)
    if len(ranks) < 2:
        return []
    typical = ranks[len(ranks) // 2]
    # Where ranks share cores or a network, those that wait also differ. A straggler stands apart from them.
    bar = max(_LEAST_GAP, (_waiting_share(typical) - _waiting_share(ranks[0])) / 2)
    late = [own for own in ranks if _waiting_share(typical) - _waiting_share(own) >= bar]
    return [_finding(own, typical, metadata.hosts().get(own.rank)) for own in late[:MOST_OF_A_KIND]]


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


CHECK = Check(
    "One rank keeps the others waiting in collectives.",
    lambda events: rank_times(events.table) if events.many_ranks else (),
    judge=_judge,
)
