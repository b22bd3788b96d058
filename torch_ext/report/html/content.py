"""What the page shows, as JSON whose size does not grow with the number of events."""

import datetime
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from ...analysis import memory
from ...events.columns import numbers, ordinals
from ...events.metadata import Metadata
from ..overview import STEP_PARTS, Overview, shortened
from ..text import printable

if TYPE_CHECKING:
    from ...result import Profile

_LONGEST_NAME = 300
_LONGEST_SENTENCE = 1000
_MOST_BARS = 240
_MOST_POINTS = 600
_MOST_DEVICES = 16
_MOST_SENTENCES = 50


class Content:
    def __init__(self, profile: "Profile") -> None:
        self._overview, self._metadata = Overview.of(profile), profile._metadata
        self._findings, self._summary = profile.findings(), profile._summary()
        self._memory = _memory(profile.events) if "profile_memory" in self._metadata.options else []

    def as_data(self, rows: int) -> dict[str, Any]:
        """With at most ``rows`` in any table."""
        overview, metadata, sentences = self._overview, self._metadata, min(rows, _MOST_SENTENCES)
        notes = metadata.all_notes()
        if len(notes) > sentences:
            notes = [*notes[:sentences], f"There are {len(notes) - sentences:,} more notes."]
        findings = [
            {
                name: _sentence(getattr(finding, name) or "")
                for name in ("message", "remedy", "line", "module")
            }
            for finding in self._findings[:sentences]
        ]
        return {
            "origin": _sentence(_origin(metadata)),
            "summary": _sentence(self._summary),
            "verdict": list(map(_sentence, overview.verdict())),
            "notes": list(map(_sentence, notes)),
            "findings": findings,
            "steps": _steps(overview.steps),
            "ops": _table(overview.ops, rows),
            "devices": _table(overview.devices, rows // 4),
            "modules": None if overview.modules is None else _modules(overview.modules, rows),
            "memory": [device | {"live": _table(device["live"], rows // 20)} for device in self._memory],
            "ranks": None if overview.ranks is None else _table(overview.ranks, rows),
        }


def _sentence(text: str) -> str:
    return shortened(printable(text), _LONGEST_SENTENCE)


def _origin(metadata: Metadata) -> str:
    parts = [metadata.host, "" if metadata.rank is None else f"rank {metadata.rank}"]
    if 10**18 < metadata.origin_unix_ns < 2**63:  # some traces count from the machine's start
        moment = datetime.datetime.fromtimestamp(metadata.origin_unix_ns // 10**9, datetime.timezone.utc)
        parts.append(f"{moment:%Y-%m-%d %H:%M} UTC")
    return ", ".join(filter(None, [f"Recorded by {metadata.source}", *parts]))


def _table(totals: pa.Table, rows: int) -> dict[str, Any]:
    shown = totals.slice(0, rows).to_pydict()
    for values in shown.values():
        values[:] = [shortened(printable(v), _LONGEST_NAME) if isinstance(v, str) else v for v in values]
    whole = float(totals["self_ns"].to_numpy().sum(dtype=float)) if "self_ns" in shown else 0
    return {"columns": shown, "count": len(totals), "self_ns": whole}


def _steps(steps: pa.Table) -> dict[str, Any] | None:
    """A bar for each step, as the mean over the ranks; or for each run of steps, if there are many."""
    if len(steps) == 0:
        return None
    rank, number = steps["rank"].to_numpy(), steps["step"].to_numpy()
    place = ordinals(rank)
    width = int(place.max()) // _MOST_BARS + 1
    bar = place // width
    count, total = np.bincount(bar), steps["total_ns"].to_numpy()
    first, last, slowest = (
        np.full(len(count), number.max()),
        np.full(len(count), number.min()),
        np.zeros(len(count)),
    )
    np.minimum.at(first, bar, number)
    np.maximum.at(last, bar, number)
    np.maximum.at(slowest, bar, total)
    parts = {part: np.bincount(bar, steps[f"{part}_ns"].to_numpy()) / count for part in STEP_PARTS}
    return {
        "labels": [
            str(a) if a == b else f"{a} to {b}" for a, b in zip(first.tolist(), last.tolist(), strict=True)
        ],
        "parts": {part: means.round().tolist() for part, means in parts.items()},
        "slowest": slowest.tolist(),
        "width": width,
        "ranks": len(np.unique(rank)),
    }


def _modules(modules: pa.Table, rows: int) -> dict[str, Any]:
    """The heaviest modules in tree order. A parent weighs no less than its child, so none is orphaned."""
    weight = modules["total_ns"].to_numpy()
    kept = modules.take(np.sort(np.lexsort((modules["depth"].to_numpy(), -weight))[:rows]))
    names = pa.array([path.rpartition(".")[2] for path in kept["module"].to_pylist()], pa.string())
    return _table(kept.set_column(0, "module", names), rows) | {"count": len(modules)}


def _memory(events: pa.Table) -> list[dict[str, Any]]:
    """For each device, the history of the rank that used it most."""
    start, rank = numbers(events, "start_ns"), numbers(events, "rank")
    fullest: dict[str, tuple[int, np.ndarray, np.ndarray]] = {}
    for device, rows, level in memory.histories(events):
        before = level[0] - numbers(events, "bytes")[rows[0]]
        time, level = np.append(start[rows[0]], start[rows]), np.append(before, level)
        if device not in fullest or level.max() > fullest[device][2].max():
            fullest[device] = (int(rank[rows[0]]), time, level)
    live, many_ranks = memory.live_at_peak(events), len(events) and rank.min() != rank.max()
    found = []
    for device, (own_rank, time, level) in sorted(fullest.items(), key=lambda item: -item[1][2].max()):
        own = (np.array(live["device"].to_pylist()) == device) & (live["rank"].to_numpy() == own_rank)
        held = live.filter(pa.array(own, pa.bool_())).select(["module", "line", "blocks", "bytes"])
        kept = _outline(time, level)
        found.append(
            {
                "device": shortened(printable(device), 40) + (f", rank {own_rank}" if many_ranks else ""),
                "time": time[kept].tolist(),
                "level": level[kept].tolist(),
                "live": held.sort_by([("bytes", "descending")]),
            }
        )
    return found[:_MOST_DEVICES]


def _outline(time: np.ndarray, level: np.ndarray) -> np.ndarray:
    """The lowest, highest and last point of each slice of time, so that no peak is smoothed away."""
    if len(time) <= 3 * _MOST_POINTS:
        return np.arange(len(time))
    edges = np.unique(np.searchsorted(time, np.linspace(time[0], time[-1], _MOST_POINTS, endpoint=False)))
    bounds = np.unique([0, *edges, len(time)]).tolist()
    points = [
        point
        for first, past in pairwise(bounds)
        for point in (first + level[first:past].argmin(), first + level[first:past].argmax(), past - 1)
    ]
    return np.unique([0, *points])
