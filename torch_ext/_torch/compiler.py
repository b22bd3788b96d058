"""What we use of torch.compile's insides. Nothing here imports the compiler, which takes a second."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeVar

import torch

from .patching import Undo, attempt, lasting_problems, require

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """Like ``torch.compiler.disable``, without importing the compiler."""
    loss = "The profiler's own code is not hidden from torch.compile, which may compile more than usual"
    attempt(loss, lasting_problems, _skip_code, function.__code__)
    return function


def _skip_code(code: CodeType) -> None:
    """Makes the compiler pass over this code, and over all that it calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def can_be_hooked() -> bool:
    """Whether the import of the compiler has ended, or got far enough for :func:`wrap_compilations`."""
    return "_dynamo" in vars(torch) or hasattr(sys.modules.get("torch._dynamo.callback"), "callback_handler")


def wrap_compilations(undo: Undo, around: Callable[[str], contextlib.AbstractContextManager[Any]]) -> None:
    """Runs each compilation inside ``around(its id)``."""
    handler = sys.modules["torch._dynamo.callback"].callback_handler
    original = handler.install_callbacks
    code = inspect.unwrap(original).__code__
    require(code.co_varnames[1 : code.co_argcount] == ("trigger", "compile_id"), "a compilation has an id")
    require(code.co_flags & inspect.CO_GENERATOR, "install_callbacks is a context manager")

    @contextlib.contextmanager
    def install_callbacks(trigger: Any, compile_id: str, **options: Any) -> Iterator[Any]:
        with around(compile_id), original(trigger, compile_id, **options) as value:
            yield value

    undo.patch(handler, "install_callbacks", install_callbacks)
