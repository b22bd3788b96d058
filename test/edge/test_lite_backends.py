"""A stand-in for a delegate backend reports its events through the function that real ones call."""

import ctypes
import json
import pickle
import subprocess
import time
import zipfile

import pytest
import torch
from edge.lite_models import Host, during_the_call
from edge.models import LITE_FILES, load_lite, rows, saved_frame

from torch_ext import edge
from torch_ext._native import recipe

REPORTER = """
#include <cstdint>
#include <string>
namespace at { enum class RecordScope : uint8_t; }
namespace torch::autograd::profiler {
void reportBackendEventToActiveKinetoProfiler(
    int64_t, int64_t, int64_t, at::RecordScope, const std::string&, const std::string&);
}
extern "C" void report(int64_t start_us, int64_t end_us, int64_t handle, int scope, const char* name) {
  torch::autograd::profiler::reportBackendEventToActiveKinetoProfiler(
      start_us, end_us, handle, static_cast<at::RecordScope>(scope), name, "dsp");
}
"""
X = torch.ones(2)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    library = tmp_path_factory.mktemp("backend") / "reporter.so"
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(
        [*command, f"-L{recipe.torch_folder() / 'lib'}", "-ltorch_cpu"], input=REPORTER.encode(), check=True
    )
    function = ctypes.CDLL(str(library)).report
    function.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_int, ctypes.c_char_p]
    scope = int(torch._C._profiler.RecordScope.LITE_INTERPRETER)

    def report(handle, name=b"fft", clock_offset_us=0):
        start = time.time_ns() // 1000 + clock_offset_us
        time.sleep(0.001)
        function(start, time.time_ns() // 1000 + clock_offset_us, handle, scope, name)

    return report


@pytest.fixture
def host():
    """The model, and the handle of its sine, which stands for an op that the backend took over."""
    with zipfile.ZipFile(LITE_FILES / "Host.ptl") as archive:
        code, handles = (
            next(
                dict(body) for name, body, *_ in pickle.loads(archive.read(part))[1:] if "taken_over" in name
            )
            for part in ("archive/bytecode.pkl", "archive/mobile_debug_handles.pkl")
        )
    place = [instruction[0] for instruction in code["instructions"]].index("OP")
    yield load_lite("Host"), handles["function_debug_handles"][0][place]
    during_the_call.clear()


def test_a_backends_events_have_its_name_and_nest_in_the_call(report, host, tmp_path):
    module, handle = host
    during_the_call.extend([lambda: report(handle), lambda: report(-1, b"bad \xff byte")])
    with edge.profile(module, tmp_path / "trace.json", with_stack=True) as prof:
        module(X)
    call, known, unknown = rows(prof)
    assert [known["name"], unknown["name"]] == ["fft [dsp]", "bad \ufffd byte [dsp]"]
    assert known["module"] == "top(Host)::<unknown>.lowered(Lowered)::forward.aten::sin"
    assert known["line"] == saved_frame(Host.taken_over, "x.sin()").replace("taken_over", "forward")
    assert unknown["module"] == call["module"]
    assert known["duration_ns"] >= 1_000_000
    assert sum(prof.totals()["self_ns"].to_pylist()) == call["duration_ns"]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["args"].get("Backend") for event in events if event.get("cat") == "cpu_op"] == [
        None,
        "dsp",
        "dsp",
    ]


def test_the_backend_of_a_second_model_is_not_given_the_names_of_the_first(report, host):
    module, handle = host
    other = load_lite("Host")
    during_the_call.append(lambda: report(handle))
    with edge.profile(module) as prof:
        other(X)
        module(X)
    assert [op["module"] is not None for op in rows(prof) if op["name"] == "fft [dsp]"] == [False, True]


def test_a_second_model_called_from_inside_the_first(host):
    module, _ = host
    other = load_lite("B")
    during_the_call.append(lambda: other(X))
    with edge.profile(module) as prof:
        module(X)
    assert [(op["name"], bool(op["module"])) for op in rows(prof)] == [
        ("edge_test::delegate", True),
        ("aten::add", False),
    ]


def test_a_backend_on_another_clock_keeps_its_duration(report, host):
    module, handle = host
    during_the_call.append(lambda: report(handle, clock_offset_us=-(10**9)))
    with edge.profile(module) as prof:
        module(X)
    reported, _ = rows(prof)
    assert (reported["name"], reported["module"]) == ("fft [dsp]", "top(Host)::<unknown>.aten::sin")
    assert reported["duration_ns"] >= 1_000_000
