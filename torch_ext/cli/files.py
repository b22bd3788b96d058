"""Opens the profiles that a command is given, and writes those it is asked for."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from .terminal import progress

if TYPE_CHECKING:
    from ..result import Profile

_ENDINGS = {
    ".json": "chrome",
    ".json.gz": "chrome",
    ".pb": "xspace",
    ".folded": "stacks",
    ".stacks": "stacks",
    ".collapsed": "stacks",
    ".txt": "stacks",
    ".parquet": "parquet",
    ".html": "html",
    ".htm": "html",
}


def open_profile(paths: Sequence[str]) -> "Profile":
    from .._loading import load
    from ..formats import traces

    with progress(f"Reading {paths[0] if len(paths) == 1 else f'{len(paths)} paths'}") as advance:
        token = traces.on_progress.set(advance)
        try:
            return load(paths[0]) if len(paths) == 1 else _open_as_one(paths)
        finally:
            traces.on_progress.reset(token)


def _open_as_one(paths: Sequence[str]) -> "Profile":
    from .._folder import load_files
    from ..formats.folder import find_profiles

    return load_files(
        file for path in paths for file in (find_profiles(path)[0] if is_folder(path) else [path])
    )


def is_folder(path: str) -> bool:
    return path.endswith(("/", os.sep)) or os.path.isdir(os.path.expanduser(path))


def format_by_ending(path: str) -> str | None:
    return next((name for ending, name in _ENDINGS.items() if path.lower().endswith(ending)), None)


def check_destination(path: str, inputs: Sequence[str] = ()) -> None:
    """Raises ValueError now for what would otherwise fail, or destroy an input, after the work."""
    path = os.path.expanduser(path)
    folder = os.path.dirname(path) or "."
    if not path or os.path.isdir(path):
        raise ValueError(f"{path!r} is not the name of a file to write")
    if not os.path.isdir(folder):
        raise ValueError(f"cannot write {path}: there is no folder {folder}")
    if not os.path.exists(path):
        if not os.access(folder, os.W_OK):
            raise ValueError(f"cannot write {path}: the folder is read-only")
    elif any(os.path.exists(other) and os.path.samefile(path, other) for other in inputs):
        raise ValueError(f"{path} is also the input: choose another name to write to")


def write(profile: "Profile", path: str, format_name: str) -> str:
    """Returns where the result is."""
    if format_name == "xspace" and format_by_ending(path) != "xspace":
        return profile.export_xspace(path)
    writers: dict[str, Callable[[str], None]] = {
        "xspace": partial(_write_one_xspace, profile),
        "chrome": profile.export_chrome_trace,
        "stacks": profile.export_stacks,
        "parquet": profile.save,
        "html": profile.export_html,
    }
    writers[format_name](path)
    return path


def _write_one_xspace(profile: "Profile", path: str) -> None:
    from ..formats.files import atomic_write
    from ..formats.xspace import encode_xspace

    if len(profile.events["rank"].unique()) > 1:
        raise ValueError(f"{path} can hold one rank only: name a folder, which gets a file for each")
    chunks = encode_xspace(profile.events, profile._metadata)
    with atomic_write(path) as file:
        file.writelines(chunks)
