"""Opens a file by what it holds, whatever it is called."""

import os

from .formats import parquet, spool
from .formats.files import PathLike
from .result import Profile


def load(path: PathLike) -> Profile:
    """Opens a saved profile, a spool, a ``torch.profiler`` trace, or a folder of ranks. Needs no torch.

    Raises:
        ValueError: the file is damaged, from a newer version, or something else.
    """
    path = os.path.expanduser(os.fspath(path))
    if os.path.isdir(path):
        from ._folder import load_folder

        return load_folder(path)
    with open(path, "rb") as file:
        head = file.read(len(spool.MAGIC))
    if head.startswith(parquet.MAGIC):
        return Profile._of(*parquet.read_profile(path))
    if head == spool.MAGIC:
        return Profile._from_rows(*spool.read_spool(path))
    from .formats.traces import read_trace

    return Profile._from_rows(*read_trace(path))
