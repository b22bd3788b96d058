"""Follows the identifiers in a torch.profiler trace from each kernel to the op that launched it."""

import numpy as np
import pyarrow as pa

from ..events.columns import copy_text, numbers, put, text
from ..events.tree import nearest
from .attribution import charge_backward
from .nesting import nest

_NONE = np.iinfo(np.int64).min  # an identifier that an event lacks


def charge_device_rows(rows: pa.Table) -> pa.Table:
    """Gives each kernel and copy the op that launched it, with that op's module, stack and shapes."""
    if "external" not in rows.column_names:
        return rows
    rows = charge_backward(nest(rows))
    kind = text(rows, "kind")
    correlation, external = numbers(rows, "correlation", _NONE), numbers(rows, "external", _NONE)
    kernels, is_op = np.flatnonzero(kind.among("device")), kind.among("op")

    launch = _find(correlation[kernels], correlation, kind.among("runtime"))
    op = np.append(nearest(numbers(rows, "parent", -1), is_op), -1)[launch]
    # Some versions of Kineto repeat the correlation where the op's external id belongs.
    stated = np.where(external[kernels] == correlation[kernels], _NONE, external[kernels])
    op = np.where(op >= 0, op, _find(stated, external, is_op))
    source = np.where(op >= 0, op, launch)  # a launch outside any op still has a module and a stack

    charged = text(rows, "op").overlaid(kernels[op >= 0], text(rows, "name").take(op[op >= 0]))
    columns = ("module", "stack", "shapes", "dtypes")
    rows = copy_text(put(rows, op=charged), columns, kernels[source >= 0], source[source >= 0])
    return rows.drop_columns(["correlation", "external"])


def _find(wanted: np.ndarray, identifiers: np.ndarray, eligible: np.ndarray) -> np.ndarray:
    """For each wanted identifier, the first eligible row that has it, or -1."""
    rows = np.flatnonzero(eligible & (identifiers != _NONE))
    if len(rows) == 0:
        return np.full(len(wanted), -1)
    rows = rows[np.argsort(identifiers[rows], kind="stable")]
    found = rows[np.searchsorted(identifiers[rows], wanted).clip(max=len(rows) - 1)]
    return np.where(identifiers[found] == wanted, found, -1)
