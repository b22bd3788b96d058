"""The verdict: a few sentences on where a profile's time went, for the terminal and the page alike."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from ..events.steps import PHASES
from ..events.units import format_time, shortened

STEP_PARTS = (*PHASES, "other")
_PART_NAMES = {"data": "data loading", "optimizer": "the optimizer"}
_LONGEST_NAME = 80


def verdict(totals: Mapping[str, pa.Table]) -> list[str]:
    """From the totals by view. The headline comes first."""
    sentences = [
        _on_steps(totals["step"]),
        _heaviest(
            totals["op"].filter(np.array(totals["op"]["kind"].to_pylist(), str) == "op"),
            "name",
            "op",
            "in ops",
        ),
        _heaviest(totals["device"], "name", "device event", "on the device"),
        _heaviest(totals["module"], "module", "layer", "in modules") if "module" in totals else None,
    ]
    return [sentence for sentence in sentences if sentence] or ["No op ran during this profile."]


def _on_steps(steps: pa.Table) -> str | None:
    total = steps["total_ns"].to_numpy()
    if not total.any():
        return None
    # The middle half of the steps: a slow first one says little about the rest.
    typical = np.argsort(total)[len(total) // 4 : len(total) - len(total) // 4]
    spent = {part: float(steps[f"{part}_ns"].to_numpy()[typical].sum()) for part in STEP_PARTS}
    part = max(spent, key=spent.__getitem__)
    opening = f"{'A typical' if len(total) > 1 else 'The one'} step takes {format_time(np.median(total))}"
    if spent["other"] == sum(spent.values()):
        return f"{opening}."
    if part == "other":
        return f"{opening}, {spent[part] / sum(spent.values()):.0%} of it outside the usual phases."
    return f"{opening}, {spent[part] / sum(spent.values()):.0%} of it in {_PART_NAMES.get(part, part)}."


def _heaviest(totals: pa.Table, label: str, thing: str, where: str) -> str | None:
    time = totals["self_ns"].to_numpy().astype(float)
    if not time.any():
        return None
    name = shortened(totals[label][int(time.argmax())].as_py(), _LONGEST_NAME)
    share = time.max() / time.sum()
    return f"The costliest {thing} is {name}, with {share:.0%} of the {format_time(time.sum())} {where}."
