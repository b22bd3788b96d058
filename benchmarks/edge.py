"""What it costs to map an exported model's ops back to its source: 1,000 runs against 10.

The model is a ResNet-18, made narrow so that the runs are quick. Times are CPU times, the best of a few.
"""

import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from torch_ext import _native, edge
from torch_ext.edge import _dump_profile

sys.path.insert(0, str(Path(__file__).parents[1] / "test" / "edge"))
import models

os.environ.setdefault("KINETO_LOG_LEVEL", "6")
IMAGE = (torch.ones(1, 3, 32, 32),)
FEW, MANY = 10, 1000


def cpu_seconds() -> float:
    return time.process_time() + sum(os.times()[2:4])  # the Inspector runs flatc in a child


def timed(function: Callable[[], object]) -> float:
    start = cpu_seconds()
    function()
    return cpu_seconds() - start


def show(what: str, figure: float, target: float, detail: str) -> None:
    verdict = "met" if figure <= target else "MISSED"
    print(f"{what:<58} {figure:6.3f}x  target <= {target}x  {verdict}  ({detail})")


def lite_stop(module: Any, runs: int, names: bool) -> float:
    with edge.profile(module, with_modules=names, with_stack=names):
        for _ in range(runs):
            module(*IMAGE)
        start = cpu_seconds()
    return cpu_seconds() - start


def lite_look_ups(module: Any, runs: int) -> int:
    session = _native.load("edge").Session(module._c, False, False, True, False, True)
    for _ in range(runs):
        module(*IMAGE)
    return len(session.stop()[2])


def lite(model: torch.nn.Module) -> None:
    module = models.to_lite(model)
    few, many = (lite_look_ups(module, runs) for runs in (FEW, MANY))
    show("lite: handles looked up, 1,000 runs / 10", many / few, 1, f"{many} and {few}")
    for runs, repeats in ((FEW, 20), (MANY, 5)):
        pairs = [[lite_stop(module, runs, names) for names in (True, False)] for _ in range(repeats)]
        named, bare = (min(times) for times in zip(*pairs, strict=True))
        detail = f"{named * 1e3:.1f} ms and {bare * 1e3:.1f} ms"
        if runs == MANY:
            show("lite: the stop with names / without, 1,000 runs", named / bare, 1.15, detail)
        else:
            print(f"{'lite: the stop with names / without, 10 runs':<58} {named / bare:6.3f}x  ({detail})")


def executorch_look_ups(dump: bytes, record: bytes) -> int:
    with mock.patch.object(_dump_profile, "_describe", wraps=_dump_profile._describe) as describe:
        edge.load_etdump(dump, record)
    return describe.call_count


def executorch(model: torch.nn.Module, folder: Path) -> None:
    from executorch.devtools import Inspector

    program = models.to_executorch(model, IMAGE)
    dumps = {runs: models.run_as_a_phone_would(program, folder, ["forward"] * runs) for runs in (FEW, MANY)}
    few, many = (executorch_look_ups(dump, program.record) for dump in dumps.values())
    show("ExecuTorch: instructions looked up, 1,000 runs / 10", many / few, 1, f"{many} and {few}")

    def load(runs: int, record: bytes | None) -> float:
        return min(timed(lambda: edge.load_etdump(dumps[runs], record)) for _ in range(9))

    few, many = (load(runs, program.record) - load(runs, None) for runs in (FEW, MANY))
    detail = f"{many * 1e3:.1f} ms and {few * 1e3:.1f} ms; per event would be 100x"
    show("ExecuTorch: time that the ETRecord adds, 1,000 runs / 10", many / few, 5, detail)

    (folder / "record").write_bytes(program.record)
    theirs = timed(lambda: Inspector(etdump_data=dumps[MANY], etrecord=str(folder / "record")))
    ours = load(MANY, program.record)
    show(
        "ExecuTorch: load_etdump / Inspector, 1,000 runs",
        ours / theirs,
        0.1,
        f"{ours:.2f} s and {theirs:.1f} s",
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    resnet = models.ResNet(width=8).eval()
    lite(resnet)
    with tempfile.TemporaryDirectory() as scratch:
        executorch(resnet, Path(scratch))
