"""What a folder holds, to compare before and after."""

import os
from pathlib import Path


def _paths(folder):
    return [Path(parent, name) for parent, folders, files in os.walk(folder) for name in folders + files]


def contents(folder):
    def read(path):
        return os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()

    return {str(path.relative_to(folder)): read(path) for path in _paths(folder)}


def everything(folder):
    """Also what shows that a file was touched, or replaced by an equal one."""
    statuses = {path: path.lstat() for path in [folder, *_paths(folder)]}
    return contents(folder), {path: (s.st_ino, s.st_mode, s.st_ctime_ns) for path, s in statuses.items()}
