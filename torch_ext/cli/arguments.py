"""Every command's options and help."""

import argparse
import math
from typing import Any

from .. import __version__
from ..analysis.views import NAMES as VIEWS
from ..events.units import parse_bytes
from ..formats import FORMATS

_WRITTEN = {name: each.endings for name, each in FORMATS.items() if each.endings}

ENDINGS = ", ".join(f"{' or '.join(endings)} ({name})" for name, endings in _WRITTEN.items())

_EXAMPLES = """examples:
  torch-ext run train.py --epochs 1           profile a script, unchanged
  torch-ext report trace.json --html out.html read a profile or a torch.profiler trace
  torch-ext diff old.parquet new.parquet      see what changed

exit status:
  0 success, 1 a failed gate, capture or check, 2 bad usage or input; `run` gives the script's own
"""
_INPUT = "a saved profile, a spool, a torch.profiler trace, a folder of ranks, or - for standard input"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-ext",
        description="Profile PyTorch code, and read the profiles and traces that you have.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"torch-ext {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, summary, add_arguments in (
        ("run", "profile an unchanged script or module", _run),
        ("report", "print the overview, tables and findings, or write them as a page", _report),
        ("diff", "show what changed between two profiles, or fail on a regression", _diff),
        ("convert", "write a Chrome trace, XSpace, folded stacks or Parquet", _convert),
        ("capture", "profile jobs that are running now", _capture),
        ("doctor", "check what works on this machine, and say what to do about the rest", _doctor),
    ):
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
        )
        add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON in place of text")
        command.set_defaults(usage_error=command.error)
    return parser


def _run(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module) [args ...]"
    parser.epilog = (
        "The summary goes to standard error. The profile is saved however the script ends. "
        "For one file a rank: torchrun --nproc-per-node 4 -m torch_ext run -o profiles/ train.py"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument(
        "-o",
        "--output",
        metavar="PATH",
        help="the file or folder to save to (default: a new .parquet file in the working directory)",
    )
    group = parser.add_argument_group("what to record")
    for flag, meaning in (
        ("--record-shapes", "the shapes and dtypes of each op's inputs"),
        ("--profile-memory", "allocations, and so peak memory"),
        ("--with-stack", "the Python stack of each op"),
        ("--with-flops", "FLOPs of matrix products, convolutions and attention"),
        ("--with-workers", "DataLoader workers too"),
        ("--device-time", "when the GPU runs each op's work, on mps or CUDA, without waiting for it"),
    ):
        group.add_argument(flag, action="store_true", help=meaning)
    group.add_argument("--no-modules", dest="with_modules", action="store_false", help="leave out modules")
    group.add_argument(
        "--max-bytes", type=_size, metavar="SIZE", help="the most to hold, such as 256M (default: 1G)"
    )
    group.add_argument(
        "--on-full",
        choices=("drop_oldest", "drop_newest"),
        type=lambda text: text.replace("-", "_"),
        help="what to lose at that limit (default: drop_oldest)",
    )
    group.add_argument(
        "--skip-steps", type=_count, default=0, metavar="N", help="start after N optimizer steps"
    )
    group.add_argument("--steps", type=_count, metavar="N", help="record N steps; the script then runs on")
    spool = group.add_mutually_exclusive_group()
    spool.add_argument(
        "--spool", metavar="PATH", help="the file that outlives a crash (default: beside the output)"
    )
    spool.add_argument("--no-spool", action="store_true", help="keep events in memory only")
    group = parser.add_argument_group("the mps device")
    group.add_argument(
        "--emulate-mps", action="store_true", help="emulate it if there is no Metal, in subprocesses too"
    )
    group.add_argument(
        "--wait-until-completed",
        action="store_true",
        help="wait for it after each op, to time each with its round trip",
    )
    _summary_options(parser)


def _report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help=f"{_INPUT}; several are read as one job")
    _summary_options(parser)


def _diff(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="A", help=f"the baseline: {_INPUT}")
    parser.add_argument("after", metavar="B", help="what to compare with it")
    parser.add_argument(
        "--fail-above",
        type=_percentage,
        metavar="N%",
        help="exit with 1 if the step, a costly op or module, or peak memory grew by more, beyond noise",
    )
    _row_limit_option(parser)


def _convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help=_INPUT)
    parser.add_argument(
        "output",
        metavar="OUT",
        help=f"a folder/ gets XSpace, and a file the format that its ending names: {ENDINGS}",
    )
    parser.add_argument("--to", choices=_WRITTEN, help="the format, whatever OUT is called")


def _capture(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A job listens if it was started with TORCH_EXT_PROFILER_PORT set, or calls start_server()."
    )
    parser.add_argument(
        "addresses", metavar="HOST:PORT[,...]", help="the jobs, which all start at one moment"
    )
    parser.add_argument(
        "logdir",
        nargs="?",
        metavar="DIR",
        default="profiles",
        help="where to save, in TensorBoard's layout: a folder or an fsspec URL (default: %(default)s)",
    )
    parser.add_argument("-o", "--output", "--logdir", metavar="DIR", help="another way to give DIR")

    def option(flag: str, default: int, about: str, kind: type = int, **more: Any) -> None:
        parser.add_argument(flag, default=default, type=kind, help=f"{about} (default: {default})", **more)

    option("--duration-ms", 1000, "how long to record", metavar="MS")
    option("--delay-ms", 0, "how long to wait first", metavar="MS")
    levels = "1: annotations and steps; 2: ops and modules too; 3: shapes, stacks and memory too"
    option("--host-tracer-level", 2, levels, choices=(1, 2, 3))
    option("--device-tracer-level", 1, "whether to record the mps track", choices=(0, 1))
    option("--attempts", 3, "how often to try a job that is idle", metavar="N")
    option("--timeout-s", 10, "how long to try a job that is busy or unreachable", float, metavar="S")
    option("--interval-s", 2, "the pause between tries", float, metavar="S")
    _summary_options(parser)


def _doctor(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each part is tried in a process of its own. Libraries that are not built yet are compiled, which "
        "takes a few minutes. The exit status is 1 if a job cannot be profiled here."
    )


def _summary_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="FILE", help="also write the report as one page")
    group = parser.add_argument_group("what to print")
    group.add_argument(
        "--by",
        action="append",
        choices=VIEWS,
        metavar="VIEW",
        help=f"a table to print, in place of the usual ones; may be repeated: {', '.join(VIEWS)}",
    )
    group.add_argument("--sort-by", metavar="COLUMN", help="such as self, total, calls, bytes or name")
    _row_limit_option(group)


def _row_limit_option(parser: Any) -> None:
    parser.add_argument(
        "--row-limit",
        type=int,
        metavar="N",
        help="rows in each table; -1 for all (default: 15, and all in JSON)",
    )


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of steps")
    return int(text)


def _size(text: str) -> int:
    if (size := parse_bytes(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500M or 2G")
    return max(size, 1 << 20) if size >= 10**6 else size  # 1MB is taken for the least that a capture needs


def _percentage(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage such as 10%")
    if 0 < percent < 1 and not text.endswith("%"):
        raise argparse.ArgumentTypeError(f"{text} is ambiguous: write {text}% or {percent * 100:g}%")
    return percent / 100
