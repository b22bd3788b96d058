"""What the checks for findings look at."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from ..events.columns import Text, numbers, text
from ..events.groups import group, sum_by
from ..events.intervals import Intervals
from ..events.metadata import Metadata
from ..events.stacks import library_frame
from ..events.steps import COMPILATION
from ..events.tree import inside
from ..events.units import format_share, format_time
from .finding import Finding
from .steady import Runs
from .utilization import DeviceTimes, Idleness, device_times, idleness

REPEATS = 8  # from this many on, something happens in a loop
LEAST_SHARE = 0.01  # of the run, for the findings that state no other


class Evidence:
    """One capture's events, with the columns that several checks need, each read once.

    ``placed`` gives the table with its modules, lines and phases. It is slow, so a check calls it last.
    """

    def __init__(
        self,
        table: pa.Table,
        metadata: Metadata,
        placed: Callable[[], pa.Table],
        many_ranks: bool,
        is_piece: bool,
    ) -> None:
        self.is_piece = is_piece  # of a long capture
        self.table, self.metadata, self.placed, self.many_ranks = table, metadata, placed, many_ranks
        self.name, self.kind = text(table, "name"), text(table, "kind")
        self.duration, self.parent = numbers(table, "duration_ns"), numbers(table, "parent", -1)
        self.is_op = self.kind.among("op")
        self.steps = np.flatnonzero(self.kind.among("step"))

    @cached_property
    def on_mps(self) -> np.ndarray:
        return self.is_op & text(self.table, "device").among("mps")

    @cached_property
    def runs(self) -> Runs:
        return Runs.of(self.table)

    @cached_property
    def in_run(self) -> np.ndarray:
        return self.runs.of_rows(self.table) >= 0

    @cached_property
    def on_main_thread(self) -> np.ndarray:
        return np.isin(numbers(self.table, "thread"), self.runs.thread, kind="sort")

    @cached_property
    def is_compiling(self) -> np.ndarray:
        compiling = Intervals.of_rows(self.table, np.flatnonzero(self.name.among(COMPILATION)))
        return compiling.contains(numbers(self.table, "start_ns"))

    @cached_property
    def gpus(self) -> list[DeviceTimes]:
        """Each rank's busiest device, if its times are the GPU's own."""
        if self.metadata.device_timing() != "measured":
            return []
        by_busy = sorted(device_times(self.table), key=lambda times: times.busy.total())
        return list({times.rank: times for times in by_busy}.values())

    @cached_property
    def idle_gpus(self) -> list[tuple[DeviceTimes, Idleness]]:
        return [(gpu, idleness(self.table, gpu)) for gpu in self.gpus]

    @cached_property
    def line(self) -> Text:
        return text(self.placed(), "line")

    @cached_property
    def module(self) -> Text:
        return text(self.placed(), "module")

    @cached_property
    def falls_back(self) -> np.ndarray:
        marked = np.zeros(len(self.table) + 1, bool)
        marked[self.parent[self.name.among("aten::_to_cpu")]] = True
        return marked[:-1] & self.is_op

    @cached_property
    def blocking(self) -> np.ndarray:
        return text(self.table, "attributes").where(lambda value: '"non_blocking": false' in value)

    def copies(self, direction: str) -> np.ndarray:
        """Copies between host and device that the user asked for."""
        found = text(self.table, "attributes").where(lambda value: f'"copy": "{direction}"' in value)
        return found & self.on_mps & ~inside(self.parent, self.falls_back) if found.any() else found

    def sites(self, chosen: np.ndarray, *keys: np.ndarray) -> list[np.ndarray]:
        """The chosen rows, grouped by line (or else by module) and by ``keys``."""
        rows = np.flatnonzero(chosen)
        if len(rows) == 0:
            return []
        place = self.line if (self.line.codes[rows] >= 0).any() else self.module
        groups, _ = group(place.codes[rows], *(key[rows] for key in keys))
        return np.split(rows[np.argsort(groups, kind="stable")], np.cumsum(np.bincount(groups))[:-1])

    def if_costly(self, kind: str, rows: np.ndarray, what: str, remedy: str) -> Iterator[Finding]:
        """A finding, unless the rows take too little of the run."""
        counted, least = rows[self.in_run[rows]], LEAST_SHARE * self.runs.whole_ns
        cost = self.time_of(counted) if self.duration[counted].sum() >= least else 0
        if cost and cost >= least:
            place = self.place(rows, self.duration[rows])
            yield Finding(kind, f"{what}, which took {self.share(cost)}.", remedy, cost, 0, *place)

    def time_of(self, rows: np.ndarray) -> int:
        """A row inside another of them is in that one's time already."""
        chosen = np.zeros(len(self.table), bool)
        chosen[rows] = True
        return int(self.duration[rows[~inside(self.parent, chosen)[rows]]].sum())

    def holds_up_gpu(self, rows: np.ndarray, least: float) -> bool:
        """Work on the host costs nothing while the GPU is busy. True if there are no times of a GPU."""
        start = numbers(self.table, "start_ns")[rows]
        idle = (gpu.idle.within(start, start + self.duration[rows]).sum() for gpu in self.gpus)
        return bool(max(idle, default=least) >= least)

    def in_workers(self) -> np.ndarray:
        names = self.metadata.threads.items()
        workers = [thread for thread, name in names if name.startswith("DataLoader worker")]
        return np.isin(numbers(self.table, "thread"), workers)

    def share(self, cost: int) -> str:
        share = format_share(min(cost / max(self.runs.whole_ns, 1), 1))
        return f"{format_time(cost)}, {share} of {'that stretch' if self.is_piece else 'the run'}"

    def place(self, rows: np.ndarray, weight: np.ndarray) -> tuple[str | None, str | None, str | None]:
        """The line, the module and the library's line that weigh most among ``rows``."""
        groups, examples = group(self.line.codes[rows], self.module.codes[rows])
        heaviest = rows[examples[sum_by(groups, weight, len(examples)).argmax()]]
        stack = text(self.placed(), "stack").at(heaviest)
        return self.line.at(heaviest), self.module.at(heaviest), stack and library_frame(stack)


def times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"
