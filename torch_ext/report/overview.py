"""The verdict: a few sentences on where a profile's time went, for the terminal and the page alike."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from ..events.steps import PHASES
from ..events.units import format_time

if TYPE_CHECKING:
    from ..result import Profile

STEP_PARTS = (*PHASES, "other")
_PART_NAMES = {"data": "data loading", "optimizer": "the optimizer"}
_LONGEST_NAME = 80


class Overview(NamedTuple):
    """The totals that every report starts from."""

    ops: pa.Table
    steps: pa.Table
    devices: pa.Table
    modules: pa.Table | None
    ranks: pa.Table | None

    @classmethod
    def of(cls, profile: "Profile") -> "Overview":
        metadata = profile._metadata
        modules = profile.totals("module") if "with_modules" in metadata.options else None
        ranks = profile.totals("rank") if metadata.extra.get("ranks") else None
        return cls(
            profile.totals("op"),
            profile.totals("step"),
            profile.totals("device"),
            modules if modules is not None and len(modules) else None,
            ranks if ranks is not None and len(ranks) > 1 else None,
        )

    def verdict(self) -> list[str]:
        """The headline first."""
        sentences = [self._on_steps(), self._on_ops(), self._on_devices(), self._on_modules()]
        return [sentence for sentence in sentences if sentence] or ["No op ran during this profile."]

    def _on_steps(self) -> str | None:
        total = self.steps["total_ns"].to_numpy()
        if not total.any():
            return None
        # The middle half of the steps: a slow first one says little about the rest.
        typical = np.argsort(total)[len(total) // 4 : len(total) - len(total) // 4]
        spent = {part: float(self.steps[f"{part}_ns"].to_numpy()[typical].sum()) for part in STEP_PARTS}
        part = max(spent, key=spent.__getitem__)
        opening = f"{'A typical' if len(total) > 1 else 'The one'} step takes {format_time(np.median(total))}"
        if spent["other"] == sum(spent.values()):
            return f"{opening}."
        if part == "other":
            return f"{opening}, {spent[part] / sum(spent.values()):.0%} of it outside the usual phases."
        return f"{opening}, {spent[part] / sum(spent.values()):.0%} of it in {_PART_NAMES.get(part, part)}."

    def _on_ops(self) -> str | None:
        is_op = np.array(self.ops["kind"].to_pylist()) == "op" if len(self.ops) else np.zeros(0, bool)
        return _heaviest(self.ops.filter(is_op), "name", "self_ns", "The costliest op", "in ops")

    def _on_devices(self) -> str | None:
        return _heaviest(self.devices, "name", "self_ns", "The costliest device event", "on the device")

    def _on_modules(self) -> str | None:
        if self.modules is None:
            return None
        return _heaviest(self.modules, "module", "self_ns", "The costliest layer", "in modules")


def _heaviest(totals: pa.Table, label: str, column: str, subject: str, where: str) -> str | None:
    time = totals[column].to_numpy().astype(float)
    if not time.any():
        return None
    name = shortened(totals[label][int(time.argmax())].as_py(), _LONGEST_NAME)
    return (
        f"{subject} is {name}, with {time.max() / time.sum():.0%} of the {format_time(time.sum())} {where}."
    )


def shortened(name: str, longest: int) -> str:
    """Keeps both ends, since long names tend to differ in the last part."""
    return name if len(name) <= longest else f"{name[: longest * 2 // 3 - 3]}...{name[-(longest // 3) :]}"
