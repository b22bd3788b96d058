"""Many ranks' files as one Profile, which reads them one at a time."""

import io
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ._guest import warn_user
from .analysis import findings, memory, ranks, views
from .analysis.finding import Finding
from .analysis.merging import add_totals, merge_findings
from .events import schema
from .events.columns import numbers, put, text
from .events.metadata import Metadata
from .events.units import format_bytes, format_time
from .formats import folder, parquet
from .formats.files import PathLike
from .passes.nesting import nest
from .report.text import printable
from .result import Profile

_SAME_END_NS = 1_000_000


class _Part(NamedTuple):
    path: str
    metadata: Metadata
    packed: bytes | None = None  # a trace or a spool as Parquet, so that it is parsed only once

    def read(self) -> Profile:
        if self.packed is None:
            return _read(self.path)
        return Profile._of(*parquet.read_stream(io.BytesIO(self.packed), self.path))


class _Survey(NamedTuple):
    """What one pass over the files finds, besides totals."""

    events: int
    unfinished: int
    step_times: np.ndarray
    peaks: dict[str, int]
    ranks: list[ranks.RankTimes]
    findings: list[Finding]


def load_folder(path: PathLike) -> Profile:
    paths, notes = folder.find_profiles(path)
    parts, failures = [], []
    for file in paths:
        try:
            parts.append(_part_of(file))
        except (OSError, ValueError) as error:  # a rank that died while writing loses no other's data
            failures.append(str(error))
    if not parts:
        raise ValueError("; ".join([f"{path} holds no profile that can be read", *failures]))
    skipped = [f"A file was left out: {failure}" for failure in failures]
    for note in skipped:
        warn_user(note)
    return _merged(parts, notes + skipped)


def load_files(paths: Iterable[PathLike]) -> Profile:
    parts = [_part_of(file) for file in dict.fromkeys(map(folder.absolute, paths))]
    if not parts:
        raise ValueError("no file was given")
    return _merged(parts, [])


def _read(path: str) -> Profile:
    from ._loading import load

    return load(path)


def _part_of(path: str) -> _Part:
    if (metadata := folder.saved_metadata(path)) is not None:
        return _Part(path, metadata)
    profile, packed = _read(path), io.BytesIO()
    parquet.write_profile(profile.events, profile._metadata, packed)
    return _Part(path, profile._metadata, packed.getvalue())


def _merged(parts: list[_Part], notes: list[str]) -> Profile:
    # The same capture may be there twice, as a spool and saved, or inside a merged profile.
    captures: dict[object, _Part] = {}
    for part in [part for part in parts if not part.metadata.hosts()] or parts:
        own = part.metadata
        key = (own.host, own.pid, own.rank, own.origin_unix_ns) if own.source == "torch_ext" else part.path
        if key not in captures or own.duration_ns > captures[key].metadata.duration_ns + _SAME_END_NS:
            captures[key] = part
    parts = list(captures.values())
    if len(parts) == 1:
        profile = parts[0].read()
        profile._metadata.notes += notes
        return profile
    if parts[0].metadata.hosts():
        raise ValueError(
            f"{parts[0].path} and {parts[1].path} each hold many ranks already: load one of them"
        )
    return _Ranks(_numbered(parts), notes)


def _numbered(parts: list[_Part]) -> list[_Part]:
    """The parts in order of rank. Processes outside a distributed job take the next free numbers."""
    holders: dict[int, _Part] = {}
    for part in (part for part in parts if part.metadata.rank is not None):
        holder = holders.setdefault(part.metadata.rank or 0, part)
        if (holder.metadata.host, holder.metadata.pid) != (part.metadata.host, part.metadata.pid):
            raise ValueError(
                f"{holder.path} and {part.path} both hold rank {part.metadata.rank}, from different "
                "processes. Give each job a folder of its own."
            )
    free: dict[tuple[str, int], int] = {}
    for own in (part.metadata for part in parts if part.metadata.rank is None):
        own.rank = free.setdefault((own.host, own.pid), max(holders, default=-1) + 1 + len(free))
    return sorted(parts, key=lambda part: (part.metadata.rank, part.metadata.origin_unix_ns))


def _combined_metadata(all_of: Sequence[Metadata], notes: list[str]) -> Metadata:
    origin = min(own.origin_unix_ns for own in all_of)
    world_size = max((own.world_size or 0 for own in all_of), default=0) or None
    held = {own.rank for own in all_of}
    noted: dict[str, list[int | None]] = {}
    for own in all_of:
        for note in own.notes:
            noted.setdefault(note, []).append(own.rank)
    notes = notes + [
        note if len(who) == len(all_of) else f"Rank {_listed(who)}: {note}" for note, who in noted.items()
    ]
    if world_size and len(held) < world_size:
        missing = [rank for rank in range(min(world_size, len(held) + 9)) if rank not in held]
        notes.append(f"Only {len(held)} of {world_size} ranks are here. Missing: rank {_listed(missing)}.")
    release = all_of[0].extra.get("torch")  # findings depend on it, also once the ranks are saved as one
    is_shared = release is not None and all(own.extra.get("torch") == release for own in all_of)
    return Metadata(
        source=all_of[0].source,
        host=all_of[0].host if len({own.host for own in all_of}) == 1 else "",
        world_size=world_size,
        origin_unix_ns=origin,
        duration_ns=max(own.origin_unix_ns + own.duration_ns for own in all_of) - origin,
        dropped=sum(own.dropped for own in all_of),
        options=[option for option in all_of[0].options if all(option in own.options for own in all_of)],
        threads={thread: name for own in all_of for thread, name in own.threads.items()},
        notes=notes,
        extra={
            "ranks": [
                {name: getattr(own, name) for name in ("rank", "host", "pid", "origin_unix_ns", "dropped")}
                for own in all_of
            ],
            **({"torch": release} if is_shared else {}),
        },
    )


def _listed(numbers: Sequence[int | None]) -> str:
    return ", ".join([*map(str, numbers[:8]), *(["..."] if len(numbers) > 8 else [])])


class _Ranks(Profile):
    """Only ``events`` and the exports need every file in memory at once."""

    def __init__(self, parts: list[_Part], notes: list[str]) -> None:
        self._parts = parts
        self._metadata = _combined_metadata([part.metadata for part in parts], notes)

    def _aligned(self, part: _Part) -> pa.Table:
        profile = part.read()
        if profile._metadata.origin_unix_ns != part.metadata.origin_unix_ns:
            raise ValueError(f"{part.path} has changed since it was loaded: load it again")
        shift = part.metadata.origin_unix_ns - self._metadata.origin_unix_ns
        rank = np.full(len(profile.events), part.metadata.rank, np.int32)
        return put(profile.events, start_ns=numbers(profile.events, "start_ns") + shift, rank=rank)

    @cached_property
    def _events(self) -> pa.Table:
        return nest(schema.concatenate(*map(self._aligned, self._parts)))

    def totals(self, by: str = "op", sort_by: str | None = None) -> pa.Table:
        view = views.find_view(by, self._metadata)
        if by == "rank":
            return views.ordered(ranks.as_table(self._survey.ranks), by, sort_by, self._metadata)
        total = view.compute(self._aligned(self._parts[0]))
        views.ordered(total, by, sort_by, self._metadata)  # a wrong sort_by need not wait for every file
        for part in self._parts[1:]:
            total = add_totals(total, view.compute(self._aligned(part)))
        return views.ordered(total, by, sort_by, self._metadata)

    def findings(self) -> list[Finding]:
        return list(self._survey.findings)

    def peak_memory(self) -> dict[str, int]:
        views.require("profile_memory", self._metadata, "peak_memory()")
        return dict(self._survey.peaks)

    def _summary(self) -> str:
        survey, count = self._survey, len(self._metadata.hosts())
        parts = [
            f"{survey.events:,} events from {count:,} rank{'s' * (count != 1)} "
            f"in {format_time(self._metadata.duration_ns)}"
        ]
        if len(survey.step_times):
            parts.append(f"median step {format_time(float(np.median(survey.step_times)))}")
        parts += [f"peak on {printable(name)} {format_bytes(peak)}" for name, peak in survey.peaks.items()]
        return "; ".join(parts + ([f"{survey.unfinished:,} unfinished"] if survey.unfinished else []))

    @cached_property
    def _survey(self) -> _Survey:
        each = [self._survey_of(part) for part in self._parts]
        times = ranks.added(own for survey in each for own in survey.ranks)
        found = merge_findings(
            [(part.metadata.rank or 0, own.findings) for part, own in zip(self._parts, each, strict=True)]
        )
        found += ranks.stragglers(times, self._metadata.hosts())
        devices = dict.fromkeys(device for own in each for device in own.peaks)
        return _Survey(
            sum(own.events for own in each),
            sum(own.unfinished for own in each),
            np.concatenate([own.step_times for own in each]),
            {device: max(own.peaks.get(device, 0) for own in each) for device in devices},
            times,
            sorted(found, key=lambda finding: (-finding.cost_ns, -finding.cost_bytes)),
        )

    def _survey_of(self, part: _Part) -> _Survey:
        events = self._aligned(part)
        return _Survey(
            len(events),
            int(numbers(events, "unfinished").sum()),
            numbers(events, "duration_ns")[text(events, "kind").among("step")],
            memory.peaks(events),
            list(ranks.rank_times(events)),
            findings.find(events, part.metadata, lambda: events),
        )
