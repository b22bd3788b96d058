"""Module paths as a tree. Each function takes time in proportion to the length of the paths."""

from collections.abc import Iterable

import numpy as np


def with_holders(paths: Iterable[str]) -> tuple[dict[str, int], list[int]]:
    """Numbers each path and each that holds one, holders first. Also gives each one's holder, or -1."""
    number: dict[str, int] = {}
    holder: list[int] = []
    for path in paths:
        new, above = [], -1
        while path not in number:
            new.append(path)
            path, dot, _ = path.rpartition(".")
            if not dot:
                break
        else:
            above = number[path]
        for path in reversed(new):
            holder.append(above)
            above = number[path] = len(number)
    return number, holder


def rolled_up(own: np.ndarray, holder: list[int]) -> np.ndarray:
    """Each row of ``own`` plus the rows of all that it holds."""
    sums = own.copy()
    for row in reversed(range(len(holder))):
        if holder[row] >= 0:
            sums[holder[row]] += sums[row]
    return sums
