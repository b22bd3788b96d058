"""The instructions that recording adds, counted by Valgrind: for costs that the clock's noise hides.

A count leaves out cache misses and the kernel. Brackets hold the range over the rounds. Linux only.
"""

import contextlib
import ctypes
import functools
import gc
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from harness import (
    ALL_OPTIONS,
    HERE,
    Profiler,
    Work,
    deep_stack,
    floor,
    generating,
    op_bound_step,
    show,
    spread,
    tiny_adds,
    torch_profiler,
)

WARM_UPS, ROUNDS = 2, 3


class Counter:
    def __init__(self, folder: Path) -> None:
        self._folder, self._library = folder, ctypes.CDLL(str(folder / "counter.so"))
        self._library.counter_enable()

    def count(self, work: Work, profiler: Profiler = contextlib.nullcontext) -> np.ndarray:
        """In a fork, since the state in which a profiler leaves malloc changes later counts by a tenth."""
        child = multiprocessing.get_context("fork").Process(target=self._run, args=(work, profiler))
        child.start()
        child.join()
        assert child.exitcode == 0
        totals = []
        for written in sorted(self._folder.glob("counts.*"), key=lambda path: int(path.suffix[1:])):
            totals.append(int(re.search(rb"^totals: (\d+)", written.read_bytes(), re.MULTILINE)[1]))
            written.unlink()
        return np.array(totals[WARM_UPS:], float)

    def _run(self, work: Work, profiler: Profiler) -> None:
        with profiler():
            gc.freeze()
            for _ in range(WARM_UPS + ROUNDS):
                work()
                self._library.counter_write()
            os._exit(0)  # torch.profiler's stop would take minutes here


def ours(**options: object) -> AbstractContextManager[object]:
    import torch_ext

    return torch_ext.profile(**options)


LAYERS = {"layers": functools.partial(ours, level="layers")}
DEFAULTS = {"floor": floor, "torch_ext": ours, "torch.profiler": torch_profiler} | LAYERS
WITH_OPTIONS = {
    "floor with inputs": functools.partial(floor, True),
    "torch_ext, all options": functools.partial(ours, **ALL_OPTIONS),
    "torch.profiler, all options": functools.partial(torch_profiler, **ALL_OPTIONS),
}


@contextlib.contextmanager
def only_imported() -> Iterator[None]:
    import torch_ext.debug.profiler
    import torch_ext.mps.profiler

    for name in torch_ext.__all__:
        getattr(torch_ext, name)
    yield


def idle(counter: Counter, step: Work) -> None:
    @contextlib.contextmanager
    def after_a_stop() -> Iterator[None]:
        with ours(**ALL_OPTIONS):
            step()
        yield

    assert "torch_ext" not in sys.modules
    base = np.median(counter.count(step))
    print(f"Change in the op-bound step's {base / 1e6:.1f} million instructions")
    states = {"with no torch_ext: the noise": contextlib.nullcontext}
    for what, state in (
        states | {"while only imported": only_imported, "after a stop": after_a_stop}
    ).items():
        show(f"  {what}", spread(100 * (counter.count(step, state) / base - 1)), unit="%")


def added(counter: Counter, title: str, work: Work, profilers: dict[str, Profiler]) -> None:
    with ours() as prof:
        work()
    events = sum(kind in ("op", "annotation", "runtime") for kind in prof.events["kind"].to_pylist())
    base = np.median(counter.count(work))
    print(f"\n{title}: {events:,} events in {base / 1e6:.1f} million instructions")
    for name, profiler in profilers.items():
        cost = counter.count(work, profiler) - base
        what = f"  added by {name} ({np.median(cost) / events:,.0f} an event)"
        show(what, spread(100 * cost / base), unit="%")


def measure(folder: Path) -> None:
    step = op_bound_step()
    workloads = {"The op-bound step": step, "Tiny adds": tiny_adds(), "A deep stack": deep_stack()}
    workloads["distilgpt2 generating"] = generating()
    with floor():
        for work in workloads.values():
            work()
    counter = Counter(folder)
    step()  # so that each fork need not translate it again
    idle(counter, step)
    for title, work in workloads.items():
        added(counter, title, work, DEFAULTS | (WITH_OPTIONS if work is step else {}))


def main() -> None:
    if not shutil.which("valgrind"):
        sys.exit("instructions.py needs valgrind on PATH. On Debian: sudo apt install valgrind")
    with floor(), ours():  # builds both libraries
        pass
    with tempfile.TemporaryDirectory() as folder:
        subprocess.check_call(["c++", "-shared", "-fPIC", HERE / "counter.cpp", "-o", f"{folder}/counter.so"])
        options = ["-q", "--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={folder}/counts"]
        command = ["valgrind", *options, sys.executable, __file__, folder]
        # Importing torch would import torch_ext, through its entry point.
        settings = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "PYTHONHASHSEED": "0"}
        subprocess.check_call(command, env=os.environ | settings)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        measure(Path(sys.argv[1]))
    else:
        main()
