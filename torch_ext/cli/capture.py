"""``torch-ext capture``."""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from ..remote.client import TraceError, trace
from .files import check_destination, open_profile
from .report import saved_line, show
from .terminal import FAILED, OK, complain, progress, say, say_json


def execute(arguments: argparse.Namespace) -> int:
    if arguments.html is not None:
        check_destination(arguments.html)
    folder: str | None
    failures = {}
    try:
        with _retries_shown(), progress(f"Capturing {arguments.addresses}"):
            folder = trace(
                arguments.addresses,
                arguments.output or arguments.logdir,
                duration_ms=arguments.duration_ms,
                num_tracing_attempts=arguments.attempts,
                host_tracer_level=arguments.host_tracer_level,
                device_tracer_level=arguments.device_tracer_level,
                delay_ms=arguments.delay_ms,
                timeout_s=arguments.timeout_s,
                interval_s=arguments.interval_s,
            )
    except TraceError as error:  # what the other hosts gave is still worth showing
        complain(str(error))
        folder, failures = error.folder, error.failures
    if folder is not None and os.path.isdir(folder):
        show(open_profile([folder]), arguments, sys.stdout, {"output": folder}, {"failures": failures})
    elif arguments.json:
        say_json({"output": folder, "failures": failures})
    elif folder is not None:
        say(saved_line("output", folder))
    return FAILED if failures else OK


class _Retries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(record.getMessage(), "note")


@contextlib.contextmanager
def _retries_shown() -> Iterator[None]:
    logger, handler = logging.getLogger("torch_ext.remote"), _Retries()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
