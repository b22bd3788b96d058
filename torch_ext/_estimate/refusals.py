"""Errors for what an estimate cannot do, each with the user's line, and the rule for reading stand-ins."""

import sys
import traceback
from collections.abc import Callable
from types import CodeType

from .._torch import modules
from ..events.stacks import FRAMEWORK, LIBRARY, USER, library_frame, owner_of, users_frame, without_folders

# The parts of torch that watch a loss, as a trainer does.
_TORCHS_BOOKKEEPING = ("torch.optim.lr_scheduler", "torch.amp.", "torch.utils.tensorboard.")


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

    def may_log(self) -> bool:
        """Whether a number that is read now can be made up. A forward pass may choose its work by it."""
        if any(modules.is_call(frame) for frame, _ in traceback.walk_stack(sys._getframe())):
            return False
        self._note("A loss or a metric was read, and got a made-up value. So the job's logs mean nothing.")
        return True

    def allows_stand_in(self) -> bool:
        """Whether the code that reads a tensor is a library's bookkeeping, which may even branch on it."""
        for frame, line in traceback.walk_stack(sys._getframe()):
            is_torchs = frame.f_globals.get("__name__", "").startswith(_TORCHS_BOOKKEEPING)
            owner = LIBRARY if is_torchs else owner_of(_as_text(frame.f_code, line))
            if owner in (USER, LIBRARY):
                return owner == LIBRARY and self.may_log()
        return False


def _as_text(code: CodeType, line: int) -> str:
    return f"{code.co_filename}({line}): {code.co_name}"
