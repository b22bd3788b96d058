"""The device's warnings, and a tally of them and of CPU fallbacks. The compiled library calls in here."""

import os
import sys
import threading
import warnings
from collections import Counter
from types import FrameType


class HazardWarning(RuntimeWarning):
    """The emulated device met something that is a race on a Mac.

    The result here is well defined, but on Metal it depends on timing. This class itself is given when one
    stream uses what another wrote, with no wait between.
    """


class UploadRaceWarning(HazardWarning):
    """The source of a ``non_blocking`` copy to the device was changed before a synchronization.

    Metal reads the source while the program goes on, so the device may get either value. The warning is
    given at the synchronization, and points at the line that started the copy.
    """


class ConcurrentUseWarning(HazardWarning):
    """Two threads were inside the device at once, which can abort the process on a Mac."""


for _category in (HazardWarning, UploadRaceWarning, ConcurrentUseWarning):
    _category.__module__ = "torch_ext.mps"

fallbacks: Counter[str] = Counter()  # by op
hazards: Counter[str] = Counter()  # by kind and place

_LIBRARIES = ("torch", "torch_ext", "contextlib", "importlib")
_warned_in_file: dict[str, dict] = {}


def _users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return frame


def find_call_site() -> tuple[bytes, int]:
    frame = _users_frame()
    if frame is None:  # autograd's thread, for one
        return os.fsencode(f"<thread {threading.get_native_id()}>"), 0
    return os.fsencode(frame.f_code.co_filename), frame.f_lineno or 0


def warn_at(site: tuple[bytes, int], message: str, category: type[Warning]) -> None:
    file = os.fsdecode(site[0])
    warnings.warn_explicit(message, category, file, site[1], registry=_warned_in_file.setdefault(file, {}))


def _hazard(site: tuple[bytes, int], message: str, category: type[HazardWarning]) -> None:
    hazards[f"{category.__name__} at {os.fsdecode(site[0])}:{site[1]}"] += 1
    warn_at(site, message, category)


def changed_upload(file: bytes, line: int) -> None:
    message = (
        f"The source of the non_blocking copy to mps at {os.fsdecode(file)}:{line} was changed before the "
        "next synchronization. On a Mac the device may get either value. Call torch.mps.synchronize() before "
        "changing it, or leave out non_blocking."
    )
    _hazard((file, line), message, UploadRaceWarning)


def concurrent_use(op: str) -> None:
    message = (
        f"Two threads are using the mps device at once: this one began {op} while another was inside. "
        "On a Mac that can abort the process. Use the device from one thread, or hold a lock."
    )
    _hazard(find_call_site(), message, ConcurrentUseWarning)


def stream_race(op: str, stream: int, writer: int) -> None:
    def named(stream_id: int) -> str:
        return f"stream {stream_id}" if stream_id else "the default stream"

    message = (
        f"{op} on {named(stream)} uses a tensor that {named(writer)} wrote, with no wait between. On a Mac "
        "it may run first. Have its stream wait, with wait_stream() or an event, or synchronize."
    )
    _hazard(find_call_site(), message, HazardWarning)


def fallback(op: str) -> None:
    fallbacks[op] += 1
