"""Living beside torch.compile: shows its compilations, and keeps our own code out of its sight."""

import sys

from .._torch import compiler
from .._torch.compiler import never_compiled as never_compiled
from .._torch.patching import Undo, attempt
from .annotations import annotate


class CompilationSpans:
    """Wraps each compilation in an annotation, also if the compiler is first imported during the capture.

    torch's own spans for this are recorded only under torch.profiler, and the compiler's public callbacks
    are cleared by ``torch.compiler.reset()``.
    """

    def __init__(self, undo: Undo, problems: list[str]) -> None:
        self._undo, self._problems = undo, problems
        self._is_waiting = True
        self.find_spec()
        if self._is_waiting:
            undo.callback(self._stop_waiting)
            sys.meta_path = [self, *sys.meta_path]  # a new list, as another thread may be walking the old

    @never_compiled
    def find_spec(self, *_: object) -> None:
        """Python calls this at each import. It finds no module, and only looks for the compiler."""
        if self._is_waiting and compiler.can_be_hooked():
            attempt(
                "Compilations are not shown",
                self._problems,
                compiler.wrap_compilations,
                self._undo,
                lambda compile_id: annotate("torch.compile", compile_id=compile_id),
            )
            self._is_waiting = False

    def _stop_waiting(self) -> None:
        self._is_waiting = False
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
