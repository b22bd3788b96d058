"""Living beside torch.compile: shows its compilations, and keeps our own code out of its sight."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

from .annotations import annotate

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """Like ``torch.compiler.disable``, without the second that importing the compiler takes."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


class CompilationSpans:
    """Wraps each compilation in an annotation, also if the compiler is first imported during the capture.

    torch's own spans for this are recorded only under torch.profiler, and the compiler's public callbacks
    are cleared by ``torch.compiler.reset()``.
    """

    def __init__(self) -> None:
        self._handler: Any = None
        self.find_spec()
        if self._handler is None:
            sys.meta_path = [self, *sys.meta_path]  # a new list, as another thread may be walking the old

    @never_compiled
    def find_spec(self, *_: object) -> None:
        """As an import finder it finds nothing. It only gets to look for the compiler at each import."""
        handler = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
        if handler is None or self._handler is not None:
            return
        original = handler.install_callbacks

        @contextlib.contextmanager
        def install_callbacks(trigger: Any, compile_id: str) -> Iterator[None]:
            with annotate("torch.compile", compile_id=compile_id), original(trigger, compile_id):
                yield

        self._handler, handler.install_callbacks = handler, install_callbacks

    def close(self) -> None:
        if self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        if self._handler is not None:
            vars(self._handler).pop("install_callbacks", None)
