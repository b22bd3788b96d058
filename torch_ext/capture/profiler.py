"""``torch_ext.profile``: a capture, or a schedule of them."""

import os
import threading
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any

import pyarrow as pa
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.profiler import ProfilerAction

from .._guest import warn_user
from ..events.columns import numbers, put, text
from ..formats.files import PathLike
from ..formats.spool.raw import why_spool_stopped
from ..passes.callbacks import Callback, checked_callbacks
from ..result import Profile
from .compilation import never_compiled
from .options import DEFAULT_MAX_BYTES, Options
from .recording import BusyError, Recording, is_busy

_RECORDS = (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)
_TORCH_SCHEDULE_CODE = torch.profiler.schedule(wait=0, warmup=1, active=1).__code__
_LOOK_AHEAD = 1000


class profile(Profile):
    """Records every op on every thread. Use it in a ``with``, or call :meth:`start` and :meth:`stop`.

    Once stopped it is the :class:`Profile` of what it recorded. One capture can be on at a time.

    Args:
        record_shapes: Keep the shapes and dtypes of each op's tensors.
        profile_memory: Record allocations, frees and out-of-memory failures.
        with_stack: Keep the Python stack of each outermost op.
        with_flops: Count the FLOPs of products, convolutions and attention. Implies ``record_shapes``.
        with_modules: Give each op the path of the module that ran it.
        schedule: What to do in each step, as made by ``torch.profiler.schedule``.
        on_trace_ready: Called with the :class:`Profile` of each stretch that was recorded.
        post_process: Functions that each take the events and return events, run in order after the stop.
        max_bytes: The most memory that the capture holds while it records.
        on_full: ``"drop_oldest"`` keeps the latest events, ``"drop_newest"`` the earliest.
        spool: A file that holds the events as they happen, for :func:`load` to read after a crash.
        with_workers: Also record the DataLoader workers that start during the capture.

    Attributes:
        step_num: The number of the step that is under way.
    """

    def __init__(
        self,
        *,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = True,
        schedule: Callable[[int], Any] | None = None,
        on_trace_ready: Callable[[Profile], object] | None = None,
        post_process: Iterable[Callback] | None = None,
        max_bytes: int = DEFAULT_MAX_BYTES,
        on_full: str = "drop_oldest",
        spool: PathLike | None = None,
        with_workers: bool = False,
    ) -> None:
        for name, function in (("schedule", schedule), ("on_trace_ready", on_trace_ready)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r}")
        self._options = Options(
            record_shapes=record_shapes,
            profile_memory=profile_memory,
            with_stack=with_stack,
            with_flops=with_flops,
            with_modules=with_modules,
            with_workers=with_workers,
            max_bytes=max_bytes,
            on_full=on_full,
            spool=spool,
        )
        self._schedule, self._on_trace_ready = schedule, on_trace_ready
        self._callbacks = checked_callbacks(post_process)
        self._lock = threading.RLock()
        self._started_in: int | None = None  # the process, while it is running
        self._recording: Recording | None = None
        self._unread: Recording | None = None
        self._action: ProfilerAction | None = None
        self._waiting_on: Callable[[int], Any] | None = None  # the schedule, while step() need only ask it
        self._unchanged = range(0)  # steps for which it need not even ask
        self._optimizer_hook: Any = None
        self._followed_optimizer: int | None = None
        self.step_num = 0

    def __getattr__(self, name: str) -> Any:
        if name not in ("_events", "_metadata"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        with self._lock:
            if self._unread is not None:
                decoded = list(self._unread.stop())
                self._unread.abandon()
                self._finish(decoded.pop(0), decoded.pop(), lazily=True)
                self._unread = None
            if name in vars(self):
                return vars(self)[name]
        raise RuntimeError(f"This profile cannot be read: {self._why_unreadable()}.")

    def _why_unreadable(self) -> str:
        if self._recording is not None:
            return "it is still running. Read it after the `with` block or stop(), or call snapshot()"
        if self._action is not None:
            return f"its schedule has recorded nothing in {self.step_num} steps"
        return "it has not been started"

    def __repr__(self) -> str:
        if self._unread is None and "_events" not in vars(self):
            return f"<torch_ext.profile: {self._why_unreadable()}>"
        return super().__repr__()

    def __enter__(self) -> "profile":
        return self.start()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None and self._recording is not None:
            self._recording.note_exception(error)
        if self._started_in is not None:
            self.stop()

    @never_compiled
    def start(self) -> "profile":
        """Starts the capture, or the schedule. A profile that has stopped may start afresh."""
        with self._lock:
            if self._started_in is not None or is_busy():
                raise BusyError("Only one profile may be run at a time.")
            self._action = _checked(self._action_in(0))
            if self._action in _RECORDS:
                self._recording = Recording(self._options)
            self._unread = self._unplaced = None
            vars(self).pop("_events", None)
            vars(self).pop("_metadata", None)
            self._started_in, self.step_num, self._followed_optimizer = os.getpid(), 0, None
            if self._schedule is not None:
                self._optimizer_hook = register_optimizer_step_post_hook(self._after_optimizer_step)
        return self

    @never_compiled
    def stop(self) -> Profile:
        """Stops the capture, from any thread, and returns it."""
        if self._in_forked_child():
            return self
        with self._lock:
            if self._started_in is None:
                raise RuntimeError("No profile started")
            self._started_in = self._waiting_on = None
            self._stop_following_optimizer()
            if self._recording is not None and self._can_wait():
                self._recording.halt()
                self._unread, self._recording = self._recording, None
            elif self._recording is not None:
                self._hand_over(keep_if_idle="_events" not in vars(self))
        return self

    @never_compiled
    def step(self) -> None:
        """Ends one step and begins the next. If this is never called, steps follow the optimizer's."""
        if (schedule := self._waiting_on) is not None:
            # The job has emptied the processor's caches, so each call and lock spared here is microseconds.
            self.step_num += 1
            if self.step_num in self._unchanged:
                return
            if (action := schedule(self.step_num)) is not self._action and not self._in_forked_child():
                with self._lock:
                    self._act(action)
            return
        if self._in_forked_child():
            return
        with self._lock:
            if self._started_in is None:
                raise RuntimeError("No profile started")
            if self._optimizer_hook is not None:
                self._stop_following_optimizer()
                if self._followed_optimizer is not None:  # it has counted this step already
                    return
            self._advance()

    def snapshot(self) -> Profile:
        """What a running capture holds so far. It goes on, and spans that are open show as unfinished."""
        recording = self._recording
        if recording is None:
            raise RuntimeError("snapshot() needs a capture that is running")
        return Profile._from_rows(*recording.snapshot(), last=self._callbacks)

    def _can_wait(self) -> bool:
        """Whether decoding can wait until the profile is read, so that a stop costs the job nothing."""
        needs_them_now = self._schedule or self._on_trace_ready or self._callbacks
        has_files = self._options.spool is not None or self._options.with_workers
        return not (needs_them_now or has_files)

    def _in_forked_child(self) -> bool:
        """A child inherits this object, but not its capture."""
        return self._started_in not in (None, os.getpid())

    @never_compiled
    def _after_optimizer_step(self, optimizer: object, *_: object) -> None:
        if torch.compiler.is_dynamo_compiling() or self._in_forked_child():
            return
        with self._lock:
            self._followed_optimizer = self._followed_optimizer or id(optimizer)
            if self._followed_optimizer == id(optimizer) and self._optimizer_hook is not None:
                self._advance(in_optimizer=True)

    def _stop_following_optimizer(self) -> None:
        if self._optimizer_hook is not None:
            self._optimizer_hook.remove()
            self._optimizer_hook = None

    def _advance(self, in_optimizer: bool = False) -> None:
        if self._recording is not None:
            self._recording.mark_step(self.step_num)
        self.step_num += 1
        self._act(self._action_in(self.step_num), in_optimizer)

    def _action_in(self, step: int) -> object:
        return ProfilerAction.RECORD if self._schedule is None else self._schedule(step)

    def _act(self, action: object, in_optimizer: bool = False) -> None:
        ended, self._action = self._action, _checked(action)
        records = action in _RECORDS
        waits = not records and self._optimizer_hook is None and self._started_in is not None
        self._waiting_on = self._schedule if waits and self._recording is None else None
        self._unchanged = _known_to_repeat(self._waiting_on, self.step_num, self._action)
        try:
            if self._recording is not None and (ended is ProfilerAction.RECORD_AND_SAVE or not records):
                self._hand_over(first=[_finish_optimizer_step] if in_optimizer else [])
        finally:
            if records and self._recording is None and self._started_in is not None:
                try:
                    self._recording = Recording(self._options)
                except BusyError:
                    warn_user("A scheduled step was not recorded, because another profile was running.")

    def _hand_over(self, first: Iterable[Callback] = (), keep_if_idle: bool = True) -> None:
        assert self._recording is not None
        recording = self._recording
        rows, metadata = recording.stop()
        recording.abandon()
        self._recording = None
        if len(rows) == 0 and not keep_if_idle:  # the job ended just as its schedule began another stretch
            return
        try:
            self._finish(rows, metadata, list(first), self._callbacks, lazily=True)
        finally:
            del rows
        if recording.spool_errno:
            cause = why_spool_stopped(recording.spool_errno)
            warn_user(
                f"The spool {self._options.spool} could not grow ({cause}). The capture went on in memory."
            )
        if self._on_trace_ready is not None:
            self._on_trace_ready(_Stretch(self))


class _Stretch(Profile):
    """One recorded stretch of a schedule. It stays as it is when the next is recorded."""

    def __init__(self, latest: profile) -> None:
        self._events, self._unplaced = latest._events, latest._unplaced
        self._metadata, self.step_num = latest._metadata, latest.step_num

    def export_chrome_trace(self, path: PathLike, **_: object) -> None:
        """``torch.profiler.tensorboard_trace_handler`` passes options that choose among torch's exporters."""
        super().export_chrome_trace(path)


def _known_to_repeat(schedule: Callable[[int], Any] | None, step: int, action: ProfilerAction) -> range:
    """The next steps with the same action. Only torch's schedules, which keep no state, are asked early."""
    past = step + 1
    if schedule is not None and getattr(schedule, "__code__", None) is _TORCH_SCHEDULE_CODE:
        while past < step + _LOOK_AHEAD and schedule(past) is action:
            past += 1
    return range(step + 1, past)


def _checked(action: object) -> ProfilerAction:
    if not isinstance(action, ProfilerAction):
        raise TypeError(f"schedule must return a torch.profiler.ProfilerAction, not {action!r}")
    return action


def _finish_optimizer_step(events: pa.Table) -> pa.Table:
    """The optimizer calls its hooks last thing inside its own annotation."""
    is_optimizer = text(events, "name").where(lambda name: name.startswith("Optimizer.step#"))
    return put(events, unfinished=numbers(events, "unfinished") & ~is_optimizer)
