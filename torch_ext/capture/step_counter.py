"""Tells which of the optimizers' steps end a step of the job, as they happen."""

import weakref

from torch.utils.weak import WeakIdKeyDictionary


class StepCounter:
    """It counts the steps of one optimizer, so that a loop with several has one step an iteration.

    Another optimizer takes over when it steps twice while the counted one does not.
    """

    def __init__(self) -> None:
        self._counted: weakref.ref[object] | None = None
        self._steps = 0  # of the counted optimizer
        self._last_seen = WeakIdKeyDictionary()  # the round in which each optimizer last stepped
        self._round = 0
        self._has_newcomer = False  # in this round

    def ends_step(self, optimizer: object) -> bool:
        counted = self._counted and self._counted()
        last_seen = self._last_seen.get(optimizer)
        if counted is None or counted is optimizer or last_seen == self._round:
            self._steps = self._steps + 1 if counted is optimizer else 1 + (last_seen is not None)
            self._counted, self._has_newcomer = weakref.ref(optimizer), False
            self._last_seen[optimizer] = self._round = self._round + 1
            return True
        self._last_seen[optimizer] = self._round
        # An optimizer that appears after the loop has gone round is taken for the start of a new stage.
        starts_stage = last_seen is None and self._steps > 1 and not self._has_newcomer
        self._has_newcomer |= starts_stage
        return starts_stage
