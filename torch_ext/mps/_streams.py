"""The stream names of ``torch.mps``. They exist on every release, and say so where torch has no streams."""

import inspect
from contextlib import AbstractContextManager
from typing import Any

import torch

from .._torch import releases
from ..emulator import ensure_device


def _stock(name: str) -> Any:
    """Looked up at each call, since starting the emulator replaces these."""
    if not releases.has_streams():
        raise RuntimeError(
            f"torch_ext.mps.{name} needs mps streams, which came with torch {releases.FIRST_WITH_STREAMS}. "
            f"This is torch {torch.__version__}."
        )
    ensure_device()
    return getattr(torch.mps, name)


class _LikeStockStream(type):
    def __instancecheck__(cls, instance: object) -> bool:
        if cls is Stream and releases.has_streams():
            return isinstance(instance, releases.stream_class())
        return super().__instancecheck__(instance)

    @property
    def __signature__(cls) -> inspect.Signature | None:
        return inspect.signature(releases.stream_class()) if releases.has_streams() else None


class Stream(metaclass=_LikeStockStream):
    """A queue of device work that runs in order, and beside that of other streams. Needs torch 2.15.

    It takes the arguments of ``torch.mps.Stream``, and gives one.
    """

    def __new__(cls, *args: Any, **options: Any) -> Any:
        # Without Metal the stock class is made only as the emulator starts, too late to be our base.
        stock = _stock("Stream")
        made = stock if cls is Stream else type(cls.__name__, (cls, stock), {})
        return stock.__new__(made, *args, **options)


def stream(stream: Stream | None) -> AbstractContextManager[None]:
    """Makes ``stream`` this thread's current one for a ``with`` block. None changes nothing."""
    return _stock("stream")(stream)


def current_stream() -> Stream:
    """The stream that this thread's ops go to."""
    return _stock("current_stream")()


def default_stream() -> Stream:
    """The stream that every thread starts with."""
    return _stock("default_stream")()


def set_stream(stream: Stream | None) -> None:
    """Makes ``stream`` this thread's current one. None changes nothing."""
    _stock("set_stream")(stream)
