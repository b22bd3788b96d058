"""Names for parts of a program. With no capture on they need neither torch nor compiled code."""

import contextlib
import functools
import inspect
import json
import math
import numbers
import sys
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    from typing_extensions import Self

Function = TypeVar("Function", bound=Callable[..., Any])

# As in csrc/recorder/layout.h.
_ANNOTATION, _STEP, _RUNTIME = 4, 5, 8
_NO_NUMBER = 2**32 - 1
_LONGEST_ATTRIBUTE = 1000


class _Active:
    __slots__ = ("recorder",)  # a slot is the fastest attribute to read

    def __init__(self) -> None:
        self.recorder: Any = None


active = _Active()


def _ask_compiler() -> bool:
    """False, except to torch.compile, which takes the answer as a constant."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_dynamo_compiling()


# Chosen once: rebinding it later would make compiled code compile again.
is_compiling = getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", _ask_compiler)


class Span:
    """What :func:`annotate` gives. A constructor written in Python would add a quarter to the idle cost."""

    __slots__ = ("_attributes", "_name")
    _kind = _ANNOTATION
    _number = _NO_NUMBER

    _name: str
    _attributes: dict[str, object]

    def __enter__(self) -> "Self":
        if (recorder := active.recorder) is not None:
            name = self._name.encode(errors="backslashreplace")
            recorder.begin(self, self._kind, name, _detail(self._attributes), self._number)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if (recorder := active.recorder) is not None:
            recorder.end(self, error)

    def __call__(self, function: Function) -> Function:
        """A coroutine or a generator gets one span, from its first step to its last."""
        if inspect.iscoroutinefunction(function):

            async def wrapper(*args: Any, **kwargs: Any) -> Any:
                with self._another():
                    return await function(*args, **kwargs)

        elif inspect.isgeneratorfunction(function):

            def wrapper(*args: Any, **kwargs: Any) -> Any:  # type: ignore[misc]
                with self._another():
                    return (yield from function(*args, **kwargs))

        else:

            def wrapper(*args: Any, **kwargs: Any) -> Any:  # type: ignore[misc]
                if is_compiling() or active.recorder is None:
                    return function(*args, **kwargs)
                with self:
                    return function(*args, **kwargs)

        return cast(Function, functools.wraps(function)(wrapper))

    def _another(self) -> "Span":
        """Calls that interleave on one thread are told apart by their span object."""
        return make_span(Span, self._name, self._attributes)


class StepSpan(Span):
    __slots__ = ("_number",)
    _kind = _STEP


class RuntimeSpan(Span):
    """A call into a device's runtime."""

    __slots__ = ()
    _kind = _RUNTIME


def annotate(name: str, **attrs: object) -> Span:
    """Names a span of code, as a context manager or a decorator. It shows in whichever capture is on.

    Keywords become the span's attributes. With no capture on it does next to nothing, so it can stay in the
    code. Inside a region that ``torch.compile`` compiles, it is left out.
    """
    if is_compiling() or type(name) is not str:
        return make_span(Span, name, attrs)
    span = Span()  # the usual case spares a call
    span._name, span._attributes = name, attrs
    return span


def make_span(kind: type[Span], name: str, attributes: dict[str, object], step: object = None) -> Span:
    if is_compiling():
        # The compiler can resume after a graph break inside this one, but not inside one of ours.
        return contextlib.nullcontext()  # type: ignore[return-value]
    if not isinstance(name, str):
        raise TypeError(f"an annotation's name must be a str, not {type(name).__name__}")
    span = kind()
    span._name, span._attributes = name, attributes
    if isinstance(span, StepSpan):
        number = int(step) if isinstance(step, numbers.Integral) else _NO_NUMBER
        span._number = number if 0 <= number < _NO_NUMBER else _NO_NUMBER
    return span


def _detail(attributes: dict[str, object]) -> str:
    """The recorder's three lines: no shapes, no dtypes, and the attributes."""
    return (
        "\n\n" + json.dumps({key: _plain(value) for key, value in attributes.items()}) if attributes else ""
    )


def _plain(value: Any) -> object:
    """What JSON can hold of ``value``. A tensor's contents are never read: that would wait for its device."""
    try:
        if value is None or isinstance(value, bool) or (isinstance(value, int) and value.bit_length() < 64):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
        if type(value).__module__ == "numpy" and value.ndim == 0 and type(value.item()) is not type(value):
            return _plain(value.item())
        if hasattr(value, "shape") and hasattr(value, "dtype"):
            return f"{type(value).__name__}({list(value.shape)}, {value.dtype})"
        if isinstance(value, list | tuple) and len(value) <= 100:
            return [_plain(item) for item in value]
        return str(value)[:_LONGEST_ATTRIBUTE].encode(errors="backslashreplace").decode()
    except Exception:  # the job must not fail for the sake of a label
        return f"<{type(value).__name__}>"
