"""Which changes between two profiles stand out from noise. docs/source/comparing.rst has the rules."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .costs import Cost, Costs, Time
from .paths import with_holders

_LEAST_SHARE = 0.05  # of the whole, that the growth of one op or module must reach
_LEAST_OPS_FOR_DRIFT = 8


class Regression(NamedTuple):
    scope: str  # total, op, module or memory
    name: str
    measure: str  # time_ns, device_ns or bytes
    before: float
    after: float


def regressions(before: Costs, after: Costs, limit: float) -> list[Regression]:
    """What grew by more than ``limit``, a fraction, even with noise counted in its favour."""
    slower = drift(before, after)
    found = list(_grown("total", {"": before.total}, {"": after.total}, before.total, limit, 1))
    found += _grown("op", before.ops, after.ops, before.total, limit, slower)
    if before.modules:
        modules = list(_grown("module", before.modules, after.modules, before.total, limit, slower))
        # A module that is slower for what it holds is no further news.
        for measure in ("time_ns", "device_ns"):
            grown = [each for each in modules if each.measure == measure]
            holders = with_holders(each.name.rpartition(".")[0] for each in grown)[0]
            found += [each for each in grown if each.name not in holders]
    for device, peak in after.peaks.items():
        if device in before.peaks and peak > before.peaks[device] * (1 + limit):
            found.append(Regression("memory", device, "bytes", before.peaks[device], peak))
    return found


def drift(before: Costs, after: Costs) -> float:
    """How many times slower the machine itself was: a busy one slows every op, and a regression few."""
    ratios = [
        cost.time.steady / old.time.steady
        for name, cost in after.ops.items()
        if (old := before.ops.get(name)) and old.time.steady
    ]
    return max(float(np.median(ratios)), 1.0) if len(ratios) >= _LEAST_OPS_FOR_DRIFT else 1.0


def _grown(
    scope: str, before: dict[str, Cost], after: dict[str, Cost], total: Cost, limit: float, slower: float
) -> Iterator[Regression]:
    for name, now in after.items():
        was = before.get(name, Cost())
        # What is new may only have taken the place of something else.
        share = 0 if scope == "total" else _LEAST_SHARE if name in before else max(_LEAST_SHARE, limit)
        if _grew(was.time, now.time, total.time, limit, share, slower):
            yield Regression(scope, name, "time_ns", was.time.steady, now.time.steady)
        if _grew(was.device, now.device, total.device, limit, share, 1):
            yield Regression(scope, name, "device_ns", was.device.steady, now.device.steady)


def _grew(was: Time, now: Time, whole: Time, limit: float, share: float, slower: float) -> bool:
    least = max(was.steady * limit, whole.steady * share)
    return whole.steady > 0 and now.low / slower > was.steady + least
