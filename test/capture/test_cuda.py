"""With no GPU, Kineto traces the CPU, and its products stand in for launches that each have a kernel."""

import json
import os
import threading

import pytest
import torch
from support import rows, totals, trainer

import torch_ext
from torch_ext._torch import kineto


class StandIn(kineto.Kineto):
    thread_offset = 0
    lost_kernels = 0

    def __init__(self, undo, device):
        assert device == "cuda"
        super().__init__(undo, None)

    def save(self, path):
        super().save(path)
        with open(path) as file:
            trace = json.load(file)
        products = [
            event for event in trace["traceEvents"] if event.get("name") in ("aten::mm", "aten::addmm")
        ]
        trace["traceEvents"] = []
        for number, product in enumerate(sorted(products, key=lambda event: -event["ts"]), 1):
            common = product | {"args": {"correlation": number}}
            launch = {
                "cat": "cuda_runtime",
                "name": "cudaLaunchKernel",
                "tid": product["tid"] + self.thread_offset,
            }
            kernel = {"cat": "kernel", "name": product["name"], "pid": 0, "tid": 7, "dur": 3}
            trace["traceEvents"] += [common | launch, *[common | kernel] * (number > self.lost_kernels)]
        with open(path, "w") as file:
            json.dump(trace, file)


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setattr(kineto, "cuda_is_present", lambda: True)
    monkeypatch.setattr(kineto, "Kineto", StandIn)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)


def large_products():
    """Each lasts long enough that its middle is inside it on either clock."""
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 256))
    return lambda: model(torch.ones(256, 256)).sum().backward()


@pytest.mark.parametrize("thread_offset", [0, 10**9])
def test_kinetos_rows_join_our_ops_by_thread_and_time(monkeypatch, thread_offset):
    monkeypatch.setattr(StandIn, "thread_offset", thread_offset)
    step = large_products()
    with torch_ext.profile(device_time=True, with_stack=True) as prof:
        for _ in range(3):
            step()
            prof.step()
    kernels = rows(prof, kind="device")
    assert all(row["lane"] == 0 for row in rows(prof)) and prof.metadata["notes"] == []
    assert all(row["line"].startswith(__file__) and row["device"] == "cuda:0" for row in kernels)
    assert [(row["step"], row["phase"], row["module"][-1]) for row in kernels] == [
        (number, phase, layer)
        for number in range(3)
        for phase, layer in zip(["forward"] * 2 + ["backward"] * 3, "01110", strict=True)
    ]
    assert (
        totals(prof, "module")["Sequential"]["device_ns"]
        == prof.totals("utilization")["busy_ns"][0].as_py()
        == 45_000
    )


def test_launches_that_have_no_kernel_are_counted(monkeypatch):
    monkeypatch.setattr(StandIn, "lost_kernels", 2)
    with torch_ext.profile(device_time=True) as prof:
        large_products()()
    assert len(rows(prof, kind="device")) == 3 and "2 launches have no kernel" in prof.table()


def test_any_thread_stops_it_and_a_forked_child_leaves_it_alone():
    step = large_products()
    for _ in range(2):
        prof = torch_ext.profile(device_time=True).start()
        step()
        assert "added at the stop" in " ".join(prof.snapshot().metadata["notes"])
        if (child := os.fork()) == 0:
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        stopper = threading.Thread(target=prof.stop)
        stopper.start(), stopper.join()
        assert len(rows(prof, kind="device")) == 5 and not torch.autograd._profiler_enabled()


def test_a_running_torch_profiler_keeps_its_trace():
    step, _ = trainer()
    with torch.profiler.profile() as theirs, torch_ext.profile(device_time=True) as prof:
        step()
    assert (
        "CUDA's kernels are not recorded (RuntimeError: torch.profiler is running)." in prof.metadata["notes"]
    )
    assert (
        sum(event.name == "aten::addmm" for event in theirs.events())
        == totals(prof)["aten::addmm"]["calls"]
        == 4
    )


def test_a_cuda_job_without_it_is_told_that_its_times_are_launch_times():
    with torch_ext.profile() as prof:
        large_products()()
    (note,) = prof.metadata["notes"]
    assert "launch times" in note and "device_time=True" in note and not rows(prof, kind="device")


def test_with_no_gpu_a_note_says_that_there_are_no_device_times(monkeypatch):
    monkeypatch.setattr(kineto, "cuda_is_present", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    with torch_ext.profile(device_time=True) as prof:
        torch.ones(1)
    (note,) = prof.metadata["notes"]
    assert ("there is no mps or CUDA device" in note) != torch.mps.is_available()
