"""Runs the compiler and its tools, in a job of which another thread may fork at any moment."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ... import _forks


def run(
    command: Sequence[str], text: str = "", folder: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """``text`` is given as a file. A forked child would hold a pipe open, and the tool would wait for it."""
    with _forks.held_off(), tempfile.TemporaryFile(dir=folder) as source:
        source.write(text.encode(errors="replace"))
        source.seek(0)
        with subprocess.Popen(
            command,
            stdin=source,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            cwd=folder,
            env=os.environ | {"LC_ALL": "C"},
        ) as process:
            try:
                with _forks.allowed():
                    output, errors = process.communicate()
            except BaseException:
                process.kill()
                raise
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Not a ``TemporaryDirectory``, which a forked child deletes when it exits."""
    folder, owner = tempfile.mkdtemp(dir=parent, prefix="busy-"), os.getpid()
    try:
        yield Path(folder)
    finally:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)
