from functools import partial

from ..sums import by_name
from ..view import Section, View

VIEW = View(
    "op",
    "op and annotation",
    partial(by_name, kinds=("op", "annotation", "runtime"), more_keys=()),
    sort_by="self_ns",
    keys=("name", "kind"),
    needs_places=False,
    section=Section(20, "By op", "Ops"),
)
