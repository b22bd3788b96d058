"""Gathers Python samples into the places that a user would name: a line, or else a function."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..events.columns import Text
from ..events.groups import sum_by
from ..events.stacks import (
    USER,
    file_and_function,
    innermost,
    library_frame,
    owners_of,
    users_frame,
    without_folders,
)

# These are parts of the function that holds them.
_UNNAMED = re.compile(r"(\n.*\): <(lambda|genexpr|listcomp|dictcomp|setcomp)>)+$")


class Place(NamedTuple):
    rows: np.ndarray
    stack: str  # the one that took longest
    others: Sequence[str] = ()  # the rest, the longest first


def costly_places(
    rows: np.ndarray, stack: Text, time: np.ndarray, in_model: list[str], least: float
) -> Iterator[Place]:
    """A place is a function with its caller. What is too cheap for that is gathered over all the callers.

    ``in_model`` are the stacks under which the model runs. Their functions hold the job's loop, and do many
    things, so they are named by line. Their libraries, such as a trainer, are named by function.
    """
    drivers = {str(users_frame(own)) for own in in_model if library_frame(own)}
    loops = set(map(file_and_function, {frame for own in in_model for frame in own.split("\n")}))
    codes = stack.codes[rows]
    spent = sum_by(codes, time[rows], len(stack.values))
    left = {code: _keys(stack.values[code], drivers, loops) for code in np.flatnonzero(spent).tolist()}
    for level in range(3):
        groups = defaultdict(list)
        for code, keys in left.items():
            groups[keys[level]].append(code)
        for own in (own for own in groups.values() if spent[own].sum() >= least):
            longest, *others = (stack.values[code] for code in sorted(own, key=lambda code: -spent[code]))
            yield Place(rows[np.isin(codes, own)], longest, others)
            left = {code: keys for code, keys in left.items() if code not in {*own}}


def _keys(stack: str, drivers: set[str], loops: set[tuple[str, str]]) -> tuple[object, object, object]:
    stack = _UNNAMED.sub("", stack)
    line, library = users_frame(stack) or "", library_frame(stack)
    frames = stack.split("\n")
    callers = tuple(frames[place] for place in _users_places(frames)[-2:-1])
    if library and line in drivers:
        return ((line, file_and_function(library)),) * 3
    function = file_and_function(line)
    by_line = function in loops or function[1] == "<module>"
    return (callers, line if by_line else function), (callers, function), function


def _users_places(frames: list[str]) -> list[int]:
    return [place for place, owner in enumerate(owners_of(frames)) if owner == USER]


def title_of(stack: str, others: Sequence[str] = ()) -> str:
    """Such as "pad, called from train.py(15): collate,". A helper's own name may say little."""
    stack, *others = (_UNNAMED.sub("", own) for own in (stack, *others))
    function = file_and_function(library_frame(stack) or users_frame(stack) or innermost(stack))[1]
    if function == "<module>":
        return "The script's own code"
    callers = [*dict.fromkeys(filter(None, map(_caller, (stack, *others))))]
    return function + f", called from {' and '.join(callers[:2])}," * bool(callers)


def _caller(stack: str) -> str | None:
    """The user's line that called the user's innermost function, if no library comes between."""
    frames = stack.split("\n")
    own = _users_places(frames)
    is_direct = len(own) > 1 and own[-2] + 1 == own[-1] and not library_frame(stack)
    return without_folders(frames[own[-2]]) if is_direct else None
