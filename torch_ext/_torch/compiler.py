"""What we use of torch.compile's insides. Nothing here imports the compiler, which takes a second."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from traceback import FrameSummary
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch

from .patching import Undo, hide_from_compiler, require

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """Like ``torch.compiler.disable``, without importing the compiler."""
    hide_from_compiler(function.__code__, with_callees=True)
    return function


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


def being_compiled() -> tuple[CodeType, str | None] | None:
    """The function that this thread has begun to compile, and why if that is not for the first time."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("torch_ext", "contextlib"):
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") != "torch._dynamo.convert_frame":
        return None
    while frame and frame.f_code.co_name != "_compile":
        frame = frame.f_back
    require(frame, "_compile starts each compilation")
    assert frame is not None
    return frame.f_locals["code"], frame.f_locals["recompile_reason"]


def watch_graph_breaks(undo: Undo, on_break: Callable[[str, list[FrameSummary]], None]) -> None:
    """Calls ``on_break`` with the reason and the stack of the code that was being traced."""
    translator = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslatorBase
    original = translator.log_graph_break
    code = inspect.unwrap(original).__code__
    require(code.co_varnames[2:4] == ("reason", "exc"), "a graph break has a reason and an exception")
    extract_stack = torch._guards.TracingContext.extract_stack

    def log_graph_break(self: object, code_options: object, reason: str, exc: Any, **options: Any) -> Any:
        if not getattr(exc, "logged", False):
            on_break(reason, getattr(exc, "real_stack", None) or extract_stack())
        return original(self, code_options, reason, exc, **options)

    undo.patch(translator, "log_graph_break", log_graph_break)


def is_own_graph(module: object, caller: FrameType | None) -> bool:
    """Whether this is a graph that the compiler made and runs, and so no module of the user's."""
    if not issubclass(type(module), torch.fx.GraphModule):
        return False
    while caller and caller.f_globals.get("__name__", "").startswith(("torch.fx.", "torch.nn.")):
        caller = caller.f_back
    names = ("torch._functorch.", "torch._dynamo.")
    return caller is not None and caller.f_globals.get("__name__", "").startswith(names)
