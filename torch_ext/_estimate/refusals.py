"""Errors for what an estimate cannot do, each with the user's line, and the rule for reading stand-ins."""

import sys
import traceback
from collections.abc import Callable
from types import CodeType

from .._torch import modules
from ..events.stacks import FRAMEWORK, LIBRARY, USER, library_frame, owner_of, users_frame, without_folders

# The parts of torch that watch a loss, as a trainer does.
_TORCHS_BOOKKEEPING = ("torch.optim.lr_scheduler", "torch.amp.")


class Refusals:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self.made: dict[str, None] = {}  # the messages, in order

    def error(self, problem: str, remedy: str) -> RuntimeError:
        frames = reversed(list(traceback.walk_stack(sys._getframe())))
        stack = "\n".join(_as_text(frame.f_code, line) for frame, line in frames)
        place = users_frame(stack) or ""
        place = place if place and owner_of(place) != FRAMEWORK else "the backward pass"
        if library := library_frame(stack):
            place += f", through {without_folders(library)}"
        message = f"Cannot estimate {place}: {problem}. {remedy}."
        self.made[message] = None
        return RuntimeError(message)

    def allows_stand_in(self) -> bool:
        """Whether the code that reads a tensor is a library's bookkeeping, such as a trainer's log.

        The user's own code and a model's forward pass may decide by the value what to compute.
        """
        reader = None
        for frame, line in traceback.walk_stack(sys._getframe()):
            if modules.is_call(frame):
                return False
            if reader is None and frame.f_globals.get("__name__", "").startswith(_TORCHS_BOOKKEEPING):
                reader = LIBRARY
            elif reader is None and (owner := owner_of(_as_text(frame.f_code, line))) in (USER, LIBRARY):
                reader = owner
        if reader == LIBRARY:
            self._note(
                "A library read a loss or a metric, and got a made-up value. So its logs mean nothing."
            )
        return reader == LIBRARY


def _as_text(code: CodeType, line: int) -> str:
    return f"{code.co_filename}({line}): {code.co_name}"
