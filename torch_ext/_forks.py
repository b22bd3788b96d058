"""Keeps the job's forks and our threads' work apart.

A forked child has only the thread that forked. A lock that another thread held, such as that of a module
which it was importing, stays locked in the child for good. So a fork waits until our threads are between
pieces of work, and they wait until the fork is over. They go in the order of their arrival.

No lock is held for this and each wait gives up, so it cannot deadlock. The script that attaches to a job
runs this file before it imports anything, so it may use only the standard library.
"""

import contextlib
import functools
import itertools
import logging  # noqa: F401  (so its fork hook runs after ours: it takes a lock that our threads need)
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

_PATIENCE_S = 5.0  # counted from the latest import, so that a slow disk is waited for
_POLL_S = 0.002


class _Turn:
    def __init__(self, is_fork: bool) -> None:
        self.thread, self.is_fork = threading.get_ident(), is_fork
        self.is_overdue = False  # nobody waits for it a second time


# By thread, and by whether it is a fork. A dictionary keeps its order, and each change of it is atomic.
_turns: dict[tuple[int, bool], _Turn] = {}


@contextlib.contextmanager
def held_off() -> Iterator[None]:
    """Other threads do not fork during this block."""
    yield from _working(True)


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """For a wait inside :func:`held_off`, during which no lock is held that a child could need."""
    yield from _working(False)


@contextlib.contextmanager
def holding(lock: contextlib.AbstractContextManager[object]) -> Iterator[None]:
    """Allows forks while it waits for the lock, and holds them off while it has it."""
    with allowed(), lock, held_off():
        yield


def thread(work: Callable[..., None], *arguments: object, name: str, daemon: bool = True) -> threading.Thread:
    """A thread inside the job. It holds off forks, so each of its waits belongs in :func:`allowed`."""

    def run() -> None:
        with held_off():
            work(*arguments)

    return threading.Thread(target=run, name=f"torch_ext {name}", daemon=daemon)


def _working(is_working: bool) -> Iterator[None]:
    key = threading.get_ident(), False
    was_working = key in _turns
    try:
        _set_working(key, is_working)
        yield
    finally:
        if key[0] == threading.get_ident():  # a child may collect the generators of a thread that it lacks
            _set_working(key, was_working)


def _set_working(key: tuple[int, bool], is_working: bool) -> None:
    if not is_working:
        _turns.pop(key, None)
    elif key not in _turns:
        _take_turn(is_fork=False, patience_s=2 * _PATIENCE_S)  # the fork may itself be waiting


def _take_turn(is_fork: bool, patience_s: float) -> None:
    turn = _turns[threading.get_ident(), is_fork] = _Turn(is_fork)
    earlier = itertools.takewhile(lambda other: other is not turn, _turns.copy().values())
    ahead = [other for other in earlier if other.is_fork != is_fork and other.thread != turn.thread]
    most_modules, deadline = 0, 0.0
    for other in ahead:
        while _turns.get((other.thread, other.is_fork)) is other and not other.is_overdue:
            if len(sys.modules) > most_modules:
                most_modules, deadline = len(sys.modules), time.monotonic() + patience_s
            if time.monotonic() > deadline:
                other.is_overdue = True
            time.sleep(_POLL_S)


def _before_fork() -> None:
    try:
        _take_turn(is_fork=True, patience_s=_PATIENCE_S)
    except BaseException as error:  # from a signal handler, such as Ctrl-C's
        _raise_after_fork(error)


def _raise_after_fork(error: BaseException) -> None:
    """Python drops what a fork's hook raises. So a last hook, which runs no bytecode, sends it again."""
    import ctypes

    # Only a class can be sent to a thread. Calling this one gives the original exception.
    sender = type(type(error).__name__, (type(error),), {"__new__": lambda *_: error})
    unsent, receiver = [ctypes.py_object(sender)], [ctypes.c_ulong(threading.get_ident())]
    sending = map(ctypes.pythonapi.PyThreadState_SetAsyncExc, receiver, unsent)
    os.register_at_fork(after_in_parent=functools.partial(next, sending, None), after_in_child=unsent.clear)


def _after_fork_in_parent() -> None:
    _turns.pop((threading.get_ident(), True), None)


def _after_fork_in_child() -> None:
    lost = {_turns.pop(key) for key in list(_turns) if key != (threading.get_ident(), False)}
    if working := {turn.thread for turn in lost if not turn.is_fork}:
        _forget_imports_of(working)


def _forget_imports_of(threads: set[int]) -> None:
    """For a fork that could not wait. The child then imports these modules from their start."""
    locks = getattr(sys.modules.get("_frozen_importlib"), "_module_locks", {})
    for name, reference in list(locks.items()):
        if getattr(reference(), "owner", None) in threads:
            del locks[name]
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                for loaded in [loaded for loaded in sys.modules if f"{loaded}.".startswith(f"{name}.")]:
                    del sys.modules[loaded]


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
