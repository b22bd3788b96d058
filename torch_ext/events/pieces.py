"""A long capture is read in pieces, each of which holds whole steps, so that its memory stays bounded."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from .. import _forks
from .._guest import ignoring
from . import schema
from .columns import nullable, numbers, put
from .groups import sum_by

Item = TypeVar("Item")

PLACES = ("module", "stack", "line", "phase", "step")
CONTINUED = "continued"  # a column of every view of a piece but the first


class Piece(NamedTuple):
    """Consecutive rows of a capture. As they are stored, ``parent`` counts from the capture's start."""

    events: pa.Table
    until_ns: int | None  # when the next piece begins
    place: Callable[[], pa.Table] | None = None  # gives the rows with their PLACES, if they lack them

    def placed(self) -> pa.Table:
        return self.events if self.place is None else self.place()


class Pieces(Protocol):
    def __call__(self, placed: bool = True, exact: bool = False) -> Iterator[Piece]:
        """With ``exact``, a span that outlasts its piece has its true self time. That may double the work."""


def is_later_piece(events: pa.Table) -> bool:
    return CONTINUED in events.schema.names


def begins_here(events: pa.Table) -> np.ndarray | bool:
    """False for the rest of a span that an earlier piece has counted."""
    return ~numbers(events, CONTINUED) if is_later_piece(events) else True


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Makes the next item on another core, while the caller works on this one.

    An executor would refuse, since a job's profile is saved after Python has shut those down.
    """
    made: list[Item] = []
    errors: list[BaseException] = []

    def make() -> None:
        try:
            made.extend(itertools.islice(items, 1))
        except BaseException as error:
            errors.append(error)

    make()
    while made:
        ready, maker = [made.pop()], _forks.thread(make, name="reader")
        with ignoring(RuntimeError):  # no thread can start while the process ends
            maker.start()
        try:
            yield ready.pop()
        finally:
            if maker.ident is not None:
                with _forks.allowed():
                    maker.join()
        if maker.ident is None:
            make()
    if errors:
        raise errors.pop()


def as_captures(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Each piece as a table of its own. A span that outlasts one is split, so that its times add up."""
    first, since, carried = 0, None, schema.empty()
    carried_rows = np.zeros(0, np.int64)
    for events, until, place in pieces:
        size, before = len(events), carried
        events = schema.concatenate(carried, events) if len(carried) else events
        start, parent = numbers(events, "start_ns"), numbers(events, "parent", -1)
        end = start + numbers(events, "duration_ns")
        rows = np.flatnonzero(end > until) if until is not None else carried_rows[:0]
        count, carried = len(carried), schema.take(events, rows)
        if first:
            parent = _renumbered(parent, carried_rows, first)
            events = put(events, parent=nullable(parent, parent >= 0))
        if count or len(rows):
            start = start if since is None else np.maximum(start, since)
            duration = (end if until is None else np.minimum(end, until)) - start
            own = duration - sum_by(parent, duration, len(events) + 1)[:-1]
            unfinished = numbers(events, "unfinished").copy()
            unfinished[rows] = False
            events = put(events, start_ns=start, duration_ns=duration, self_ns=own, unfinished=unfinished)
        if since is not None:
            events = events.append_column(CONTINUED, [np.arange(len(events)) < count])
        yield Piece(
            events, until, place and functools.cache(functools.partial(_placed, events, before, place))
        )
        carried_rows = np.append(carried_rows[rows[rows < count]], rows[rows >= count] - count + first)
        first, since = first + size, until


def _placed(events: pa.Table, carried: pa.Table, place: Callable[[], pa.Table]) -> pa.Table:
    placed = schema.concatenate(carried, place())
    return put(events, **{name: placed[name].chunk(0) for name in PLACES})


def _renumbered(parent: np.ndarray, carried_rows: np.ndarray, first: int) -> np.ndarray:
    """For a table that holds the carried rows, and then the capture's rows from ``first`` on."""
    own = np.where(parent >= first, parent - np.int32(first - len(carried_rows)), np.int32(-1))
    if len(carried_rows):
        earlier = np.flatnonzero(np.isin(parent, carried_rows))
        own[earlier] = np.searchsorted(carried_rows, parent[earlier])
    return own
