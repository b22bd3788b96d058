import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..._guest import ignoring
from ...events.columns import numbers, text
from ...events.memory import FAILURE
from ...events.metadata import Metadata
from ...events.stacks import library_frame, without_folders
from ...events.steps import BACKWARD_PREFIX
from ...events.tree import inside, nearest
from ...events.units import format_bytes, shortened
from ..evidence import Evidence
from ..finding import Check, Finding, costliest
from ..standing import Standing

_IN_GENERAL = {
    "optimizer": "Give the optimizer fused=True, or use one with less state.",
    "forward": "Use a smaller batch, activation checkpointing or torch.autocast.",
    "backward": "Use a smaller batch, activation checkpointing or torch.autocast.",
}
_FOR_DETAIL = "Record with profile_memory=True to see what held the rest, and what each remedy would save."


def _look(evidence: Evidence) -> Iterator[list[Finding]]:
    """Speaks of the last failure, since that is the one that ends a job."""
    if FAILURE not in evidence.name.values or not len(
        failures := np.flatnonzero(evidence.name.among(FAILURE))
    ):
        return
    events, row = evidence.placed(), int(failures[-1])
    op, where = _failed_op(events, row)
    device, attributes = text(events, "device").at(row) or "cpu", _parsed(text(events, "attributes").at(row))
    figures = {name: size for name, size in attributes.items() if type(size) is int and 0 < size < 2**63}
    module, phase = (text(events, column).at(where) for column in ("module", "phase"))
    line, stack = (
        text(events, column).at(where) or text(events, column).at(row) for column in ("line", "stack")
    )
    requested = figures.get("requested_bytes", 0)
    parts = [
        f"Out of memory on {device}: {shortened(op or 'an allocation', 80)}",
        f"asked for {format_bytes(requested)}" if requested else "failed",
        f"in {shortened(module, 80)}" if module else "",
        {"backward": "during backward", "optimizer": "in the optimizer's step"}.get(phase or "", ""),
    ]
    sentences = [" ".join(filter(None, parts)) + (f", at {without_folders(line)}." if line else ".")]
    if attributes.get("went_on") is True:
        sentences.append("The job caught the error and went on.")
    # Memory is given back as the error leaves the op, so the moment is looked for from the last op's start.
    began = np.flatnonzero(evidence.is_op[:row]).max(initial=-1) if op else row
    standing = Standing.fullest(events, evidence.metadata, min(int(began), where), row).get(device)
    if standing is not None:
        sentences.append(f"Meanwhile {device} held {standing}.")
    elif held := figures.get("held_bytes"):
        sentences.append(f"Meanwhile {device} held {format_bytes(held)}.")
    sentences += _on_the_allocator(figures)
    if len(failures) > 1:
        sentences.append(f"This is the last of {len(failures):,} failures.")
    remedy = standing.remedies(where, requested) if standing is not None else ""
    remedy = remedy or _IN_GENERAL.get(phase or "", "Make that tensor smaller, or let go of others first.")
    if "profile_memory" not in evidence.metadata.options:
        remedy += f" {_FOR_DETAIL}"
    library = stack and library_frame(stack)
    yield [Finding("out_of_memory", " ".join(sentences), remedy, 0, requested, line, module, library)]


def _judge(clues: Sequence[tuple[int | None, list[Finding]]], metadata: Metadata) -> list[Finding]:
    """A clue is a list, so that those from the pieces of a long capture are not added up. The last counts."""
    return costliest(list({rank: clue[0] for rank, clue in clues}.items()), metadata)


def _failed_op(events: pa.Table, row: int) -> tuple[str | None, int]:
    """The op's name, and a row that has its place.

    An error that was seen only in Python is from the last op before it, if any ran.
    """
    if (charged := text(events, "op").at(row)) is not None:
        return charged, row
    rank, name, parent = numbers(events, "rank"), text(events, "name"), numbers(events, "parent", -1)
    is_op = text(events, "kind").among("op") & name.where(lambda own: "::" in own)
    is_op &= ~name.starting(BACKWARD_PREFIX, "torch::autograd::", "profiler::")
    # Backward runs on a thread of its own.
    is_near = (numbers(events, "thread") == numbers(events, "thread")[row]) | text(events, "phase").among(
        "backward"
    )
    earlier = np.flatnonzero((is_op & is_near & (rank == rank[row]))[:row])
    if len(earlier) == 0:
        return None, row
    return name.at(nearest(parent, is_op & ~inside(parent, is_op))[earlier[-1]]), int(earlier[-1])


def _parsed(attributes: str | None) -> dict[str, Any]:
    found: Any = None
    with ignoring(ValueError, RecursionError):
        found = json.loads(attributes or "{}")
    return found if isinstance(found, dict) else {}


def _on_the_allocator(figures: dict[str, int]) -> Iterator[str]:
    for name, sentence in (
        ("other_bytes", "Metal held {} more, outside torch's allocator."),
        ("cached_bytes", "The allocator's cache held {} more, in pieces that did not fit."),
        ("free_bytes", "The device had {} free."),
        ("limit_bytes", "The limit is {}."),
    ):
        if name in figures:
            yield sentence.format(format_bytes(figures[name]))


CHECK = Check(
    "An allocation failed, also if the job caught the error. It leads the verdict.", _look, judge=_judge
)
