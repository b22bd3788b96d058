"""What is known of a capture besides its events."""

import dataclasses
import datetime
import json
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .columns import present, text

OPTIONS = ("record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules", "with_python")
_FILLED_BY_OPTIONS = ("shapes", "bytes", "stack", "flops", "module")
FIRST_DATE_NS = 10**18  # an origin before this counts from the machine's start, as some traces do
BUG = "torch_ext has a bug"  # opens the note on a pass that failed


def options_shown_by(events: Any) -> dict[str, bool]:
    """For each option, whether its column of an event table holds anything."""
    is_python = text(events, "kind").among("python")  # those rows have stacks whatever the options
    pairs = zip(OPTIONS, _FILLED_BY_OPTIONS, strict=False)
    shown = {option: bool((present(events, column) & ~is_python).any()) for option, column in pairs}
    return shown | {"with_python": bool(is_python.any())}


class Process(NamedTuple):
    """What tells one run of a job from another. Traces and older files have only the defaults."""

    token: str = ""  # random, and the same for all the captures of a process
    parent: int = 0  # its process id
    started_unix_ns: int = 0
    run_id: str = ""  # as torchrun names the job
    in_group: bool = False  # whether it has been in a process group


@dataclass
class Metadata:
    source: str = "torch_ext"  # what recorded it
    host: str = ""
    pid: int = 0
    rank: int | None = None  # None outside a distributed job
    world_size: int | None = None
    origin_unix_ns: int = 0  # the wall-clock time at which start_ns is 0
    clock_shift_ns: int = 0  # among other ranks: what its collectives show that its clock is behind by
    duration_ns: int = 0
    dropped: int = 0  # events lost to a limit
    options: list[str] = field(default_factory=list)  # those of OPTIONS that were on
    threads: dict[int, str] = field(default_factory=dict)  # names, by the thread column
    notes: list[str] = field(default_factory=list)  # sentences that every table and export shows
    extra: dict[str, Any] = field(default_factory=dict)  # anything else that JSON can hold

    def aligned_origin_ns(self) -> int:
        return self.origin_unix_ns + self.clock_shift_ns

    def began(self) -> str:
        """The date and the time, or "" if they are not known."""
        if not FIRST_DATE_NS < self.origin_unix_ns < 2**63:
            return ""
        moment = datetime.datetime.fromtimestamp(self.origin_unix_ns // 10**9, datetime.timezone.utc)
        return f"{moment:%Y-%m-%d %H:%M} UTC"

    def all_notes(self) -> list[str]:
        if not self.dropped:
            return list(self.notes)
        return [f"{self.dropped:,} events were dropped at a limit, and are in no total.", *self.notes]

    def require(self, option: str | None, what: str) -> None:
        if option is not None and option not in self.options:
            raise ValueError(f"{what} needs a profile recorded with {option}=True")

    def failed_passes(self) -> list[str]:
        """The notes on them, which every format keeps. Events that have any are not finished."""
        return [note for note in self.notes if f"{BUG}: its pass " in note]

    def process(self) -> Process:
        stated = self.extra.get("process")
        stated = stated if isinstance(stated, dict) else {}
        usual = Process()._asdict().items()
        return Process(
            **{name: stated[name] for name, value in usual if type(stated.get(name)) is type(value)}
        )

    def lost_until_ns(self) -> int | None:
        """The time up to which a full ring has overwritten events, if it has."""
        until = self.extra.get("lost_until_ns")
        return until if isinstance(until, int) else None

    def device_timing(self) -> Literal["measured", "waited", "dispatch"]:
        """What a device row's time is: the GPU's own, that of an op that was waited for, or a dispatch."""
        if self.extra.get("device_time") or "mps_mode" not in self.extra:
            return "measured"
        return "waited" if self.extra.get("wait_until_completed") else "dispatch"

    def processes(self) -> list[dict[str, Any]]:
        """The captures that a merged profile was made of, each with its rank and host."""
        listed = self.extra.get("ranks")
        listed = listed if isinstance(listed, list) else []
        return [own for own in listed if isinstance(own, dict) and isinstance(own.get("rank"), int)]

    def hosts(self) -> dict[int, str]:
        """The host of each rank of a merged profile."""
        return {own["rank"]: str(own.get("host", "")) for own in self.processes()}

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def from_dict(cls, fields: object) -> "Metadata":
        """Raises ValueError for a field of the wrong type."""
        if not isinstance(fields, dict):
            raise ValueError("its metadata is not a JSON object")
        metadata = cls()
        for name, default in vars(cls()).items():
            value = fields.get(name, default)
            if not isinstance(value, int | None if default is None else type(default)):
                raise ValueError(f"its metadata has a bad {name}")
            setattr(metadata, name, value)
        metadata.threads = {int(thread): str(name) for thread, name in metadata.threads.items()}
        metadata.notes = [str(note) for note in metadata.notes]
        return metadata
