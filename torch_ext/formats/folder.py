"""Finds the profiles in a folder, by what the files hold."""

import os

from ..events.metadata import Metadata
from . import earlier, format_of, parquet
from .files import PathLike
from .logdir import RUNS

_TRACE_SUFFIXES = (".json", ".json.gz", ".json.zst")


def _absolute(path: PathLike) -> str:
    return os.path.abspath(os.path.expanduser(path))


def is_one_capture(path: str) -> bool:
    """Whether the file is in a TensorBoard run, whose processes were captured together on purpose."""
    return os.path.dirname(os.path.dirname(path)).endswith(f"/{RUNS}")


def find_profiles(path: PathLike) -> tuple[list[str], list[str]]:
    """The files of a folder; or else of its latest TensorBoard run; or else of its subfolders. Also notes."""
    root = _absolute(path)
    if own := _profiles(_entries(root)):
        kept = filter(earlier.is_set_aside, _entries(os.path.join(root, earlier.FOLDER)))
        return own + _profiles(list(kept)), []
    runs = root if root.endswith(f"/{RUNS}") else os.path.join(root, RUNS)
    filled = [run for run in reversed(_entries(runs)) if _profiles(_entries(run))]
    if filled:
        note = f"This is the latest of {len(filled)} runs, {filled[0]}. Load a run's folder to see that one."
        return _profiles(_entries(filled[0])), [note] if len(filled) > 1 else []
    files = [file for child in _entries(root) for file in _entries(child)]
    return _profiles(files) or _traces(_entries(root)) or _traces(files), []


def saved_metadata(path: str) -> Metadata | None:
    """The metadata of a saved profile, which needs none of its events. None for another kind of file."""
    if not os.path.isfile(path) or _format_name(path) != "parquet":
        return None
    with open(path, "rb") as file:
        return parquet.read_metadata(file, path)


def _entries(folder: str) -> list[str]:
    try:
        names = sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [os.path.join(folder, name) for name in names if not name.startswith(".")]


def _format_name(path: str) -> str:
    with open(path, "rb") as file:
        return format_of(file).name


def _profiles(paths: list[str]) -> list[str]:
    """Saved profiles, then spools. A file that is named as one counts too, so that its damage is reported."""
    names = {path: _format_name(path) for path in paths if os.path.isfile(path) and os.access(path, os.R_OK)}
    saved = [path for path, name in names.items() if name == "parquet" or path.endswith(".parquet")]
    return saved + [path for path, name in names.items() if name == "spool" and path not in saved]


def _traces(paths: list[str]) -> list[str]:
    return [path for path in paths if path.lower().endswith(_TRACE_SUFFIXES) and os.path.isfile(path)]
