"""Traces that the installed torch.profiler writes, against sums over the file and torch's own figures."""

import collections
import gzip
import json
import re
from decimal import Decimal

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torch_ext
from torch_ext.formats.traces import source


def make_model():
    return nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Flatten(), nn.Linear(32, 4), nn.ReLU())


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = dict.fromkeys(("record_shapes", "profile_memory", "with_stack", "with_flops"), True)
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, schedule=schedule, **options) as profiler:
        for _ in range(3):
            model(torch.ones(2, 1, 4, 4)).sum().backward()
            optimizer.step()
            profiler.step()
    path = tmp_path_factory.mktemp("torch") / "trace.json"
    profiler.export_chrome_trace(str(path))
    return path


def test_counts_and_times_equal_a_sum_over_the_file(trace):
    calls, time = collections.Counter(), collections.Counter()
    for event in json.loads(trace.read_text(), parse_float=Decimal)["traceEvents"]:
        if event.get("cat") in ("cpu_op", "user_annotation") and not event["name"].startswith("ProfilerStep"):
            calls[event["name"]] += 1
            time[event["name"]] += event["dur"] * 1000
    totals = torch_ext.load(trace).totals().to_pylist()
    assert {row["name"]: row["calls"] for row in totals} == calls
    assert {row["name"]: row["total_ns"] for row in totals} == time
    assert calls["aten::addmm"] == 2


def test_steps_modules_lines_and_flops(trace):
    profile = torch_ext.load(trace)
    assert profile.totals("step")["step"].to_pylist() == [1, 2]
    modules = {row["module"]: row for row in profile.totals("module").to_pylist()}
    assert set(modules) == {"Sequential_0"} | {
        f"Sequential_0.{n}_0" for n in ("Conv2d", "Flatten", "Linear", "ReLU")
    }
    assert all(row["calls"] == 2 and row["backward_ns"] > 0 for row in modules.values())
    assert all("test_torch_traces.py" in line for line in profile.totals("line")["line"].to_pylist())
    with FlopCounterMode(display=False) as counter:
        make_model()(torch.ones(2, 1, 4, 4)).sum().backward()
    assert modules["Sequential_0"]["flops"] == 2 * counter.get_total_flops()


def test_peak_memory_is_the_files_highest_total(trace):
    events = json.loads(trace.read_text())["traceEvents"]
    highest = max(event["args"]["Total Allocated"] for event in events if event["name"] == "[memory]")
    assert torch_ext.load(trace).peak_memory() == {"cpu": highest}


SAVED_AS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "two gzip members": lambda text: gzip.compress(text[:999].encode()) + gzip.compress(text[999:].encode()),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "gzip and mark": lambda text: gzip.compress(text.encode("utf-8-sig")),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "minified": lambda text: json.dumps(json.loads(text), separators=(",", ":")),
    "sorted, indented": lambda text: json.dumps(json.loads(text), sort_keys=True, indent="\t"),
    "numbers as text": lambda text: re.sub(r'(?<=": )(-?[\d.]+)(?=[,\s])', r'"\1"', text),
    "header last": lambda text: json.dumps(dict(reversed(json.loads(text).items()))),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_however_it_was_saved_it_reads_the_same(trace, load, saved_as, monkeypatch):
    clean = torch_ext.load(trace)
    monkeypatch.setattr(source, "BLOCK_BYTES", 5003)
    other = load(SAVED_AS[saved_as](trace.read_text()))
    assert other.events.to_pylist() == clean.events.to_pylist()
    assert other.metadata == clean.metadata


def test_names_that_torch_leaves_unescaped(tmp_path):
    names = ['say "hi"', 'x", "y', '{"device": "cpu"}(12): run', '"', 'a"}, {"b']
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        for name in names:
            with torch.profiler.record_function(name):
                torch.ones(1)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    profile = torch_ext.load(tmp_path / "trace.json")
    assert [row["name"] for row in profile.events.to_pylist() if row["kind"] == "annotation"] == names
    assert profile.metadata["notes"] == []


def test_the_autograd_profilers_bare_array(tmp_path):
    with torch.autograd.profiler.profile(use_kineto=True) as profiler:
        torch.ones(2) + 1
    profiler.function_events.export_chrome_trace(str(tmp_path / "trace.json"))
    totals = torch_ext.load(tmp_path / "trace.json").totals().to_pylist()
    assert {row["name"]: row["calls"] for row in totals} == {e.key: e.count for e in profiler.key_averages()}
