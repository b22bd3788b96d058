"""A progress bar on standard error, if that is a terminal. Quick to import."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

Advance = Callable[[float], None]  # takes the fraction that is done

_shown: list[Advance] = []


def is_live(stream: TextIO | None) -> bool:
    """Whether it is a terminal. A job may put any object that can write in a stream's place."""
    is_terminal = not getattr(stream, "closed", True) and getattr(stream, "isatty", bool)()
    return is_terminal and os.environ.get("TERM") != "dumb"


@contextlib.contextmanager
def progress(doing: str) -> Iterator[Advance]:
    """``doing`` must be printable. Work inside other work moves the bar that is there."""
    if _shown or not is_live(sys.stderr):
        yield next(iter(_shown), lambda _: None)
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    label = TextColumn("{task.description}", markup=False)
    console = Console(stderr=True, color_system=None if os.environ.get("NO_COLOR") else "auto")
    columns = (label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        task = display.add_task(doing, total=None)

        def advance(done: float) -> None:
            display.update(task, total=1, completed=min(done, 0.99))

        try:
            _shown.append(advance)
            yield advance
        finally:
            _shown.clear()
