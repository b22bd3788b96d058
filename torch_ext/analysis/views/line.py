import pyarrow as pa

from ...events.columns import group, numbers, text
from ...events.tree import inside
from ..sums import Sums, labels, with_rate
from ..view import View


def _by_line(events: pa.Table) -> pa.Table:
    kind, line = text(events, "kind"), text(events, "line")
    is_op = kind.among("op")
    groups, examples = group(line.codes)
    sums = Sums(events, groups, len(examples))
    outermost = is_op & ~inside(numbers(events, "parent", -1), is_op)
    backward = text(events, "phase").among("backward")
    self_ns, backward_ns = sums.of("self_ns", is_op), sums.of("self_ns", is_op & backward)
    times = {"forward_ns": self_ns - backward_ns, "backward_ns": backward_ns, "self_ns": self_ns}
    totals = labels({"line": line}, examples) | {"calls": sums.count(outermost)} | times
    listed = (line.codes[examples] >= 0) & (sums.count(kind.among("op", "device", "memory")) > 0)
    return pa.table(totals | with_rate(sums.costs(kind))).filter(listed)


VIEW = View("line", "line of your code", _by_line, sort_by="self_ns", keys=("line",), needs="with_stack")
