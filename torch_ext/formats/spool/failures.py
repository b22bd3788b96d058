"""Makes one row of each failure to allocate, from the op that failed and from the error that it raised."""

import json
import re

import numpy as np

from ...events.units import parse_bytes
from .raw import ON_MPS, Kind, Raw

_RAISED, _LEFT_CAPTURE = 1, 2  # as in csrc/probes/probes.h
_SIZE = r"([\d.]+ (?:bytes|[KMGT]i?B))"
# As the allocators of the CPU, Metal and CUDA word them.
_FIGURES = {
    "requested_bytes": rf"(?:ried to allocate|Invalid buffer size:) {_SIZE}",
    "held_bytes": rf"(?:MPS allocated:|Of the allocated memory) {_SIZE}",
    "other_bytes": rf"other allocations: {_SIZE}",
    "cached_bytes": rf"{_SIZE} is reserved by PyTorch but unallocated",
    "free_bytes": rf"of which {_SIZE} is free",
    "limit_bytes": rf"(?:max allowed:|total capacity of) {_SIZE}",
}


def describe_failures(
    fields: dict[str, np.ndarray], kind: np.ndarray, rows: np.ndarray, raw: Raw
) -> tuple[np.ndarray, list[tuple[str, str | None]]]:
    """Which of the rows stay, and the device and attributes of those. With no call between, two are one."""
    if len(rows) == 0:
        return np.zeros(0, bool), []
    # The return to a module is a record of no length, and no call.
    calls = np.flatnonzero((kind == Kind.OP) | (kind == Kind.MODULE) & (fields["end"] != fields["start"]))
    calls_before, names = np.searchsorted(calls, rows), raw.names()
    stays = np.zeros(len(rows), bool)
    devices: list[str] = []
    figures: list[dict[str, object]] = []
    latest: dict[int, dict[str, object]] = {}  # by the number of its message
    first = -1
    for place, row in enumerate(rows.tolist()):
        name, fate = int(fields["name"][row]), fields["number"][row]
        if fate == _LEFT_CAPTURE:
            latest.get(name, {}).pop("went_on", None)
            continue
        if first < 0 or calls_before[place] != calls_before[first]:
            stays[first := place] = True
            devices.append("mps" if fields["tag"][row] & ON_MPS else "cpu")
            figures.append({"requested_bytes": int(fields["end"][row])} if fields["end"][row] else {})
        if 0 < name < len(names):
            latest[name] = figures[-1] = _figures_in(names[name]) | figures[-1]
            fields["stack"][rows[first]] = fields["stack"][rows[first]] or fields["stack"][row]
            if names[name].startswith("CUDA"):
                devices[-1] = f"cuda:{(re.findall(r'GPU ([0-9]+)', names[name]) or ['0'])[0]}"
        # Without a stop, nothing says whether the error ended the job, unless more calls follow.
        if fate == _RAISED and (raw.stop_ticks or calls_before[place] < len(calls)):
            figures[-1]["went_on"] = True
    return stays, [
        (device, json.dumps(own) if own else None) for device, own in zip(devices, figures, strict=True)
    ]


def _figures_in(message: str) -> dict[str, object]:
    found = {name: match[1] for name, pattern in _FIGURES.items() if (match := re.search(pattern, message))}
    # Older releases write GB for GiB.
    sizes = {name: parse_bytes(re.sub("bytes|i?B", "", size)) for name, size in found.items()}
    return {name: size for name, size in sizes.items() if size is not None} | {"error": message}
