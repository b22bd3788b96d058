"""Writing a file so that it is whole or untouched."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from typing import BinaryIO

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def atomic_write(path: PathLike, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yields a file that replaces ``path`` only if the block ends without an error.

    An export that can be made again need not be ``durable``: it waits for the disk only to replace a file.
    """
    asked = os.path.expanduser(os.fspath(path))
    if os.path.exists(asked) and not os.path.isfile(asked):  # a pipe or a device; for a folder, the error
        with open(asked, "wb") as stream:
            yield stream
        return
    target = os.path.realpath(asked)
    temporary = os.path.join(os.path.dirname(target), f".{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            if durable or os.path.exists(target):
                os.fsync(file.fileno())
        if os.path.exists(target):
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, temporary):
            raise
        raise OSError(error.errno, error.strerror, asked) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
