from collections.abc import Iterator

from ...events.columns import text
from ..evidence import REPEATS, Evidence, times
from ..finding import Check, Finding


def _look(events: Evidence) -> Iterator[Finding]:
    moves_weights = text(events.placed(), "stack").where(lambda s: "): _apply" in s or "load_state_dict" in s)
    # A blocking download is a synchronization, and is reported as one.
    copies = (events.copies("to_device") | (events.copies("to_host") & ~events.blocking)) & ~moves_weights
    if len(events.steps) > 2:  # the first step also holds the job's start-up, in which it moves its model
        copies[: events.steps[1]] = False
    for rows in events.sites(copies):
        if len(rows) >= REPEATS and len(rows) > 4 * len(events.steps):  # a batch is a few tensors a step
            yield events.finding(
                "repeated_copies",
                rows,
                f"Tensors were copied between host and device {times(len(rows))}",
                "Create them on the device, copy them once before the loop, or batch them into one copy.",
            )


CHECK = Check(
    f"One place copies between host and mps {REPEATS} times or more, and more than 4 times a step.",
    _look,
    needs_mps=True,
)
