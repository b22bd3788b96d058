"""``torch-ext run``. Until the script imports torch, nothing heavy is imported here either."""

import argparse
import contextlib
import itertools
import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import Any

from ..formats import format_by_ending
from .files import check_destination, is_folder
from .script import AfterTorch, Script, print_uncaught
from .terminal import BAD_INPUT, FAILED, OK, complain, describe, say, say_json

_RECORDING_OPTIONS = (
    "record_shapes",
    "profile_memory",
    "with_stack",
    "with_flops",
    "with_modules",
    "with_workers",
    "max_bytes",
    "on_full",
)
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def execute(arguments: argparse.Namespace) -> int:
    is_module = arguments.module is not None
    words = [*arguments.module, *arguments.script] if is_module else arguments.script
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        arguments.usage_error("give a script to run, or -m and a module")
    try:
        script = Script(words, is_module)
        run = _Run(arguments, script.name, [] if is_module else words[:1])
    except (OSError, ValueError) as error:
        complain(describe(error))
        return BAD_INPUT
    if arguments.emulate_mps:
        os.environ["TORCH_EXT_EMULATE_MPS"] = "1"
    try:
        run.begin()
        script.run()
    except SystemExit as error:
        if run.finish() or error.code not in (None, 0):
            raise
        return FAILED
    except BaseException as error:
        print_uncaught(error)
        run.finish()
        if not isinstance(error, KeyboardInterrupt):
            return FAILED
        sys.excepthook = lambda *_: None
        raise  # the interpreter then ends by SIGINT, which tells a shell to stop too
    return OK if run.finish() else FAILED


class _Run:
    def __init__(self, arguments: argparse.Namespace, name: str, inputs: list[str]) -> None:
        self._arguments, self._pid, self._stderr = arguments, os.getpid(), sys.stderr
        rank = os.environ.get("RANK", "")
        self._rank = int(rank) if rank.isdecimal() and "WORLD_SIZE" in os.environ else None
        self._output = self._choose_output(arguments.output, name)
        self._format = format_by_ending(self._output) or "parquet"
        if self._format == "stacks" and not arguments.with_stack:
            raise ValueError(f"{arguments.output} would hold folded stacks, which need --with-stack")
        self._spool = None
        if not arguments.no_spool:
            beside = _unused(
                self._output.removesuffix(".parquet"), ".spool"
            )  # an older one may be all that is left
            self._spool = self._of_this_rank(arguments.spool) if arguments.spool else beside
        if arguments.html is not None:
            arguments.html = self._of_this_rank(arguments.html)
        for path in filter(None, (self._output, self._spool, arguments.html)):
            check_destination(path, inputs)
        if self._spool in (self._output, arguments.html or ""):
            raise ValueError("the spool needs a name of its own: it is deleted after the save")
        self._profile: Any = None
        self._waiting: AfterTorch | None = None
        self._refused = self._saving = False
        self._signal: int | None = None

    def _choose_output(self, asked: str | None, name: str) -> str:
        if asked is not None and not is_folder(asked):
            return self._of_this_rank(asked)
        folder = os.path.abspath(os.path.expanduser(asked or "."))
        os.makedirs(folder, exist_ok=True)
        stem = os.path.join(folder, f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
        # Runs that start together cannot see one another's files yet.
        return _unused(
            f"{stem}-{self._pid}" if self._rank is None else f"{stem}.rank{self._rank}", ".parquet"
        )

    def _of_this_rank(self, path: str) -> str:
        """Absolute, since the script may change directory."""
        path = os.path.abspath(os.path.expanduser(path))
        if self._rank is None:
            return path
        stem, ending = os.path.splitext(path)
        if ending in (".gz", ".pb"):
            stem, first = os.path.splitext(stem)
            ending = first + ending
        return f"{stem}.rank{self._rank}{ending}"

    def begin(self) -> None:
        for number in _ENDING_SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, self._on_signal)
        os.register_at_fork(after_in_child=self._leave_child_alone)
        self._waiting = AfterTorch(self._start)

    def _leave_child_alone(self) -> None:
        if self._waiting:
            self._waiting.cancel()
        for number in _ENDING_SIGNALS:
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, signal.SIG_DFL)

    def _start(self) -> None:
        arguments = self._arguments
        options = {
            name: value for name in _RECORDING_OPTIONS if (value := getattr(arguments, name)) is not None
        }
        try:
            self._profile = _started(options | {"spool": self._spool}, arguments)
        except Exception as error:  # better to know now than after hours of an unprofiled job
            complain(f"cannot start the profiler: {describe(error)}", stream=self._stderr)
            self._refused = True
            raise SystemExit(BAD_INPUT) from None

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        """Saves, and then ends as the signal would have: with no cleanup of the script's."""
        if signal.getsignal(number) != self._on_signal:
            return  # the script's own handler is passing it on, and has its own way to end
        self._signal = number
        if not self._saving:
            self._save_and_show()

    def finish(self) -> bool:
        """Waits for the script's threads, as the interpreter would, and saves. Says whether that worked."""
        if os.getpid() != self._pid or self._refused:
            return True
        import concurrent.futures.thread  # noqa: F401  # libraries import it, which fails after the next call

        try:
            threading._shutdown()  # type: ignore[attr-defined]
        except KeyboardInterrupt as error:
            print_uncaught(error)
        with contextlib.suppress(Exception):  # the script may have closed it
            sys.stdout.flush()
        return self._save_and_show()

    def _save_and_show(self) -> bool:
        self._saving = True
        # torchrun passes on a Ctrl-C that its workers have had already.
        on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            device_failed = self._print_device_error()
            profile = self._save()
            signal.signal(signal.SIGINT, signal.SIG_DFL if on_interrupt is None else on_interrupt)
            return profile is not None and self._show(profile) and not device_failed
        finally:
            for number in _ENDING_SIGNALS:
                if signal.getsignal(number) == self._on_signal:
                    signal.signal(number, signal.SIG_DFL)
            if self._signal is not None:
                signal.signal(self._signal, signal.SIG_DFL)
                signal.raise_signal(self._signal)

    def _print_device_error(self) -> bool:
        """Whether a wait met a GPU error so late that the script had no op left to raise it."""
        if self._profile is None or not self._arguments.wait_until_completed:
            return False
        from ..capture.device_errors import raise_device_error

        try:
            raise_device_error()
        except Exception as error:
            print_uncaught(error)
            return True
        return False

    def _save(self) -> Any:
        if self._waiting:
            self._waiting.cancel()
        try:
            profile = _nothing_recorded(self._rank) if self._profile is None else self._profile.stop()
            for path in filter(None, (self._output, self._arguments.html)):
                os.makedirs(os.path.dirname(path), exist_ok=True)  # the script may have removed it
            from ..result import export

            export(profile, self._format, self._output)
        except Exception as error:
            kept = self._spool and os.path.exists(self._spool)
            advice = f". The events are in {self._spool}, which every command reads" if kept else ""
            self._complain(f"the profile was not saved: {describe(error)}{advice}")
            return None
        if self._spool and self._profile is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._spool)
        return profile

    def _show(self, profile: Any) -> bool:
        from .report import saved_line, show

        arguments, output = self._arguments, self._output
        try:
            if not self._rank:
                show(profile, arguments, self._stderr, {"output": output})
                return True
            if arguments.html is not None:  # one summary is enough to read
                profile.export_html(arguments.html)
            if arguments.json:
                say_json({"output": output}, self._stderr)
            else:
                say(saved_line("output", output), self._stderr)
        except (OSError, ValueError) as error:
            self._complain(f"{describe(error)}. The profile is saved, in {output}")
            return self._stderr.closed
        return True

    def _complain(self, message: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # the terminal may be gone
            complain(message, stream=self._stderr)


def _unused(stem: str, ending: str) -> str:
    names = (f"{stem}{f'-{number}' if number > 1 else ''}{ending}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _started(options: dict[str, Any], arguments: argparse.Namespace) -> Any:
    if arguments.skip_steps or arguments.steps:
        from torch.profiler import ProfilerAction

        wanted = range(arguments.skip_steps, arguments.skip_steps + (arguments.steps or 2**62))
        options["schedule"] = lambda step: ProfilerAction.RECORD if step in wanted else ProfilerAction.NONE
    if arguments.wait_until_completed:
        from ..mps.profiler import start

        return start(wait_until_completed=True, **options)
    from ..capture.profiler import profile

    return profile(**options).start()


def _nothing_recorded(rank: int | None) -> Any:
    from ..events import schema
    from ..events.metadata import OPTIONS, Metadata
    from ..result import from_rows

    note = "The script ended before it imported torch. Its subprocesses, if any, are not profiled."
    return from_rows(schema.empty(), Metadata(rank=rank, options=list(OPTIONS), notes=[note]))
