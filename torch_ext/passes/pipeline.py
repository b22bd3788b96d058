"""The way from a source's raw rows to a finished event table."""

from collections.abc import Sequence

import pyarrow as pa

from ..events import schema
from ..events.metadata import Metadata
from .attribution import charge_backward, charge_memory, find_lines, inherit_modules
from .callbacks import Callback
from .flops import count_flops
from .nesting import nest
from .signposts import follow_ops
from .steps import add_step_spans, assign_phases, assign_steps

# Our callbacks that say where each event belongs. They write only module, stack, line, phase and step.
PLACING = (inherit_modules, charge_backward, follow_ops, find_lines, assign_phases, assign_steps)


def with_steps(rows: pa.Table) -> pa.Table:
    """One rank's rows, in any order and with any of the optional columns, ready to nest."""
    return add_step_spans(schema.conform(rows))


def arrange(rows: pa.Table) -> pa.Table:
    return nest(with_steps(rows))


def costing(metadata: Metadata) -> Sequence[Callback]:
    """Our callbacks that fill what totals by op need."""
    return [charge_memory, count_flops] if "with_flops" in metadata.options else [charge_memory]
