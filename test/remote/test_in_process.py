import json
import os

import numpy as np
import pytest
import torch
from remote.real_xprof import step_times, xspaces

import torch_ext
import torch_ext.debug.profiler as xp
from torch_ext.formats import parquet


def test_start_and_stop_trace(tmp_path):
    with pytest.raises(RuntimeError, match=r"^No profile started$"):
        xp.stop_trace()
    xp.start_trace(tmp_path)
    with pytest.raises(RuntimeError, match=r"^Only one profile may be run at a time\.$"):
        xp.start_trace(tmp_path)
    for step in (4, 5):
        with xp.StepTrace("train", step_num=step):
            torch.ones(2).cos()
    run = xp.stop_trace()
    with pytest.raises(RuntimeError, match="No profile started"):
        xp.stop_trace()
    assert len(os.listdir(run)) == 2
    assert [step["stepnum"] for step in step_times(*xspaces(run))] == ["train 4", "train 5"]
    assert torch_ext.load(tmp_path).totals("step")["step"].to_pylist() == [4, 5]


def test_start_trace_beside_a_profile(tmp_path):
    with torch_ext.profile():
        with pytest.raises(RuntimeError, match="Only one profile"):
            xp.start_trace(tmp_path)
        with pytest.raises(RuntimeError, match="No profile started"):
            xp.stop_trace()


def test_a_failed_write_loses_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    xp.start_trace(tmp_path)
    torch.ones(2).cos()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(parquet, "write_profile", full)
        xp.stop_trace()
    assert "aten::cos" in torch_ext.load(xp.stop_trace()).table()


def test_traces_show_in_any_capture():
    @xp.trace_me("decorated")
    def double(value):
        """Twice."""
        return 2 * value

    with torch_ext.profile() as profile:
        with xp.StepTrace("train", step_num=np.int64(7), epoch=1), xp.Trace(name="inner", size=2.5) as span:
            assert double(4) == 8
        with pytest.raises(KeyError), xp.Trace("fails"):
            raise KeyError
    assert type(span) is type(torch_ext.annotate("a")) and double.__doc__ == "Twice."
    events = profile.events.to_pylist()
    assert [(e["kind"], e["name"], e["step"], json.loads(e["attributes"] or "{}")) for e in events[:3]] == [
        ("step", "train", 7, {"epoch": 1}),
        ("annotation", "inner", 7, {"size": 2.5}),
        ("annotation", "decorated", 7, {}),
    ]
    assert events[3]["name"] == "fails" and not events[3]["unfinished"]


def test_a_step_sets_the_flag_on_entry_and_does_not_synchronize(monkeypatch):
    monkeypatch.setattr(torch._C, "_mps_deviceSynchronize", pytest.fail, raising=False)
    xp.set_tracer_marked_step(False)
    step = xp.StepTrace("train", step_num=3)
    assert isinstance(step, type(torch_ext.annotate("a")))
    with xp.Trace("plain"):
        assert xp.get_tracer_marked_step() is False
    with torch_ext.profile() as profile, step:
        assert xp.get_tracer_marked_step() is True
    assert xp.get_tracer_marked_step() is True
    assert profile.events["kind"].to_pylist() == ["step"]


def test_traces_cause_no_graph_break():
    @xp.trace_me("function")
    def function(value):
        with xp.StepTrace("train", step_num=1), xp.Trace("inner", size=1):
            return value + 1

    assert torch.compile(function, backend="eager", fullgraph=True)(torch.ones(1)).item() == 2
