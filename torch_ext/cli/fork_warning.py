"""From 3.12 on, Python warns of a fork in a process with several threads. Ours should not cause that."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

_FILTER = ("ignore", re.compile(r"This process \(pid=\d+\) is multi-threaded"), DeprecationWarning, None, 0)


@contextlib.contextmanager
def threads_cause_no_fork_warning() -> Iterator[None]:
    """For threads started within it. The script is still warned if it has threads of its own."""
    import psutil

    def threads() -> set[int]:
        return {thread.id for thread in psutil.Process().threads()}

    def choose_filter() -> None:
        filters: Any = warnings.filters
        if _FILTER in filters:
            filters.remove(_FILTER)
        with contextlib.suppress(psutil.Error):
            if len(threads() - ours) == 1:
                filters.insert(0, _FILTER)

    try:
        before = threads()
    except psutil.Error:
        yield
        return
    yield
    ours = threads() - before
    os.register_at_fork(after_in_parent=choose_filter)
