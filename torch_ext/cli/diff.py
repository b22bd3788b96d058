"""``torch-ext diff``."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

from ..analysis.costs import Cost, Costs, has_steps, measure
from ..analysis.diff import Regression, drift, regressions
from ..events.units import format_bytes, format_time, shortened
from ..report import text
from ..result import recorded_by
from .files import open_profile
from .report import row_limit
from .terminal import FAILED, OK, progress, say, say_json, styled

_ENOUGH_STEPS = 5
_NOTABLE_DRIFT = 1.1


def _format_calls(calls: float) -> str:
    return f"{calls:,.2f}".rstrip("0").rstrip(".")


class _Measure(NamedTuple):
    of: Callable[[Cost], float]
    unit: Callable[[float], str]
    heading: str  # of its columns
    label: str  # of its total


_MEASURES = {
    "time_ns": _Measure(lambda cost: cost.time.shown, format_time, "Time", "Time"),
    "device_ns": _Measure(lambda cost: cost.device.shown, format_time, "Device", "Device time"),
    "calls": _Measure(lambda cost: cost.calls, _format_calls, "Calls", "Op calls"),
    "bytes": _Measure(lambda cost: cost.bytes, format_bytes, "Allocated", "Allocated"),
}


def execute(arguments: argparse.Namespace) -> int:
    paths = {"A": arguments.before, "B": arguments.after}
    profiles = {side: recorded_by(open_profile([path])) for side, path in paths.items()}
    with progress("Comparing"):
        stepped = [has_steps(profile.events) for profile in profiles.values()]
        before, after = (measure(profile.events, all(stepped)) for profile in profiles.values())
    gated = arguments.fail_above is not None
    for path, costs in zip(paths.values(), (before, after), strict=True):
        if gated and not (costs.ops or costs.total.device.shown):
            raise ValueError(f"{path} holds no ops, so there is nothing for --fail-above to judge")
    found = regressions(before, after, arguments.fail_above) if gated else []

    notes = [f"{side}: {note}" for side, profile in profiles.items() for note in profile.metadata.all_notes()]
    options = [set(profile.metadata.options) for profile in profiles.values()]
    notes += _cautions(before, after, any(stepped), options[0] ^ options[1])
    measures = [name for name in _MEASURES if name != "bytes" or "profile_memory" in options[0] & options[1]]
    result: dict[str, Any] = {
        "per": "step" if all(stepped) else "profile",
        "steps": {"before": before.steps, "after": after.steps},
        "total": _compared(before.total, after.total, measures),
        "peak_memory": {
            device: {"before": peak, "after": after.peaks[device]}
            for device, peak in before.peaks.items()
            if device in after.peaks
        },
        "ops": _rows(before.ops, after.ops, measures),
        "modules": _rows(before.modules, after.modules, measures) if before.modules and after.modules else [],
        "notes": notes,
    }
    limit = row_limit(arguments)
    if arguments.json:
        gate = {
            "fail_above": arguments.fail_above,
            "failed": bool(found),
            "regressions": [each._asdict() for each in found],
        }
        say_json(result | {key: result[key][:limit] for key in ("ops", "modules")} | gate)
    else:
        lines = _as_text(result, limit)
        say("\n".join(lines + (_gate_lines(found, arguments.fail_above, all(stepped)) if gated else [])))
    return FAILED if found else OK


def _cautions(before: Costs, after: Costs, any_steps: bool, differing: set[str]) -> list[str]:
    notes = []
    if not before.steps:
        notes.append(
            f"{'Only one' if any_steps else 'Neither'} profile has steps, so whole profiles are compared."
        )
    elif min(before.steps, after.steps) < _ENOUGH_STEPS:
        notes.append(f"With fewer than {_ENOUGH_STEPS} steps to compare, noise can pass for a change.")
    if differing:
        notes.append(
            f"Only one profile was recorded with {', '.join(sorted(differing))}, which itself takes time."
        )
    if (slower := drift(before, after)) >= _NOTABLE_DRIFT:
        notes.append(f"Most ops are slower in B, typically by {slower - 1:.0%}. Was the machine busier?")
    return notes


def _compared(before: Cost, after: Cost, measures: list[str]) -> dict[str, Any]:
    return {m: {"before": _MEASURES[m].of(before), "after": _MEASURES[m].of(after)} for m in measures}


def _rows(before: dict[str, Cost], after: dict[str, Cost], measures: list[str]) -> list[dict[str, Any]]:
    """The largest change in time first."""
    rows = [
        {"name": name} | _compared(before.get(name, Cost()), after.get(name, Cost()), measures)
        for name in before | after
    ]
    return sorted(rows, key=lambda row: (-_moved(row["time_ns"]) - _moved(row["device_ns"]), row["name"]))


def _moved(pair: dict[str, float]) -> float:
    return abs(pair["after"] - pair["before"])


def _change(before: float, after: float) -> str:
    if before == after:
        return "same"
    return "new" if not before else "gone" if not after else f"{after / before - 1:+.1%}"


def _from_to(before: float, after: float, unit: Callable[[float], str]) -> str:
    return f"{unit(before)} -> {unit(after)} ({_change(before, after)})"


def _as_text(result: dict[str, Any], limit: int | None) -> list[str]:
    per_step, steps = result["per"] == "step", result["steps"]
    heading = (
        f"A typical step, of {steps['before']:,} in A and {steps['after']:,} in B"
        if per_step
        else "The whole profile"
    )
    labels = {name: each.label for name, each in _MEASURES.items()}
    if not per_step:
        labels["time_ns"] = "Recorded time"
    facts = {
        labels[name]: _from_to(pair["before"], pair["after"], _MEASURES[name].unit)
        for name, pair in result["total"].items()
        if any(pair.values())
    }
    facts |= {
        f"Peak on {text.printable(device)}": _from_to(pair["before"], pair["after"], format_bytes)
        for device, pair in result["peak_memory"].items()
    }
    width = max(map(len, facts), default=0)
    lines = [styled(heading, "bold"), *(f"{label:<{width}}  {fact}" for label, fact in facts.items())]
    for key, title in (("ops", "By op, in self time"), ("modules", "By module, with all that it holds")):
        if result[key]:
            lines += ["", styled(title, "bold"), _table(result[key], limit)]
    notes = [f"Note: {text.printable(note)}" for note in result["notes"]]
    return lines + [""] * bool(notes) + notes


def _table(rows: list[dict[str, Any]], limit: int | None) -> str:
    shown = rows[:limit]
    columns = [text.aligned("Name", [text.label(row["name"]) for row in shown], is_text=True)]
    for name, (_, unit, title, _) in _MEASURES.items():
        if not any(any(row.get(name, {}).values()) for row in rows):
            continue
        pairs = [(row[name]["before"], row[name]["after"]) for row in shown]
        if name.endswith("_ns"):
            cells = {f"{title} A": [unit(a) for a, _ in pairs], f"{title} B": [unit(b) for _, b in pairs]}
            cells["Change"] = [_change(a, b) for a, b in pairs]
        else:
            cells = {title: [unit(a) if a == b else f"{unit(a)} -> {unit(b)}" for a, b in pairs]}
        columns += [text.aligned(heading, values, is_text=False) for heading, values in cells.items()]
    return text.side_by_side(columns, len(rows) - len(shown)).replace("row_limit=None", "--row-limit -1")


def _gate_lines(found: list[Regression], limit: float, per_step: bool) -> list[str]:
    if not found:
        return ["", styled(f"Passed: nothing grew by more than {limit * 100:g}%, beyond noise.", "green")]
    lines = ["", styled(f"Failed: with noise taken out, these grew by more than {limit * 100:g}%.", "red")]
    for each in found:
        name = text.printable(shortened(each.name, 80))
        subjects = {"total": "the step" if per_step else "the whole", "memory": f"peak memory on {name}"}
        where = " on the device" if each.measure == "device_ns" else ""
        figures = _from_to(each.before, each.after, _MEASURES[each.measure].unit)
        lines.append(f"- {subjects.get(each.scope, f'{each.scope} {name}')}{where}: {figures}")
    return lines
