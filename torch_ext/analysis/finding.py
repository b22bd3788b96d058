"""One piece of advice."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """A problem that :meth:`Profile.findings` found, with its cost, its place and its remedy."""

    kind: str
    """A fixed word for programs to match, such as ``cpu_fallback``."""
    message: str
    """What happens, and what it costs."""
    remedy: str
    """What to do about it."""
    cost_ns: int = 0
    """The time that it takes in this profile."""
    cost_bytes: int = 0
    """The memory that it holds."""
    line: str | None = None
    """The user's line, if the profile has stacks."""
    module: str | None = None
    """The module that it happens in, if any."""

    def __str__(self) -> str:
        place = ", in ".join(filter(None, (self.line, self.module)))
        return " ".join([self.message, *([f"At {place}."] if place else []), self.remedy])
