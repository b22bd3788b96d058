"""What could harm a Mac: torch's tracer, GPU errors, Metal's serial queue, its clock, its limits."""

import contextlib
import gc
import subprocess
import sys
import threading

import pytest
import torch
from support import assert_well_nested, rows, totals, trainer

import torch_ext
from torch_ext import _native
from torch_ext._torch import releases
from torch_ext.mps import profiler

pytestmark = pytest.mark.mps


@pytest.fixture
def tracer(monkeypatch):
    """The calls of torch's tracer, on a device that passes for Metal."""
    calls = []
    monkeypatch.setattr(torch_ext.emulator, "is_emulated", lambda: False)
    monkeypatch.setattr(torch.mps.profiler, "start", lambda *arguments: calls.append(("start", *arguments)))
    monkeypatch.setattr(torch.mps.profiler, "stop", lambda: calls.append(("stop",)))
    return calls


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"wait_until_completed": True}, {"signposts": False}])
def test_on_metal_the_tracer_stays_off_unless_it_is_asked_for(tracer, options):
    with profiler.profile(**options) as prof:
        torch.ones(10_000, device="mps").sum()
    assert tracer == [] and rows(prof, kind="device", name="aten::sum")


def test_signposts_warn_of_the_ops_at_risk_and_start_after_this_thread_has_used_the_device(tracer):
    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            tracer.append(("op", result.device.type))
            return result

    with pytest.warns(RuntimeWarning, match="can crash the process in .*scans.* sorts") as caught, Watch():
        profiler.start("event", signposts=True)
    assert len(profiler.stop().events) == 0
    assert tracer == [("op", "mps"), ("start", "event", False), ("stop",)]
    assert caught[0].filename == __file__
    assert ("8,192" in str(caught[0].message)) == (releases.installed() < (2, 16))


def test_signposts_never_start_from_a_side_thread(tracer):
    thread = threading.Thread(target=lambda: profiler.start(signposts=True))
    with pytest.warns(RuntimeWarning, match="signposts=True is ignored"):
        thread.start()
        thread.join()
    torch.ones(1, device="mps")
    assert rows(profiler.stop(), kind="device", name="aten::ones") and tracer == []


def test_signposts_must_be_a_boolean():
    with pytest.raises(TypeError, match="signposts must be True, False or None"):
        profiler.start(signposts="no")


@pytest.fixture
def bad_lookup():
    values, index = torch.ones(4, device="mps"), torch.tensor([99], device="mps")
    yield lambda: values[index]
    torch.mps.synchronize()  # the error must have been raised once, and only once
    assert values.sum().item() == 4


def test_with_no_profile_a_gpu_error_comes_at_the_next_wait(bad_lookup):
    wrong = bad_lookup() * 2
    with pytest.raises(torch.AcceleratorError, match="index 99 is out of bounds"):
        wrong.item()
    wrong[torch.tensor([5], device="mps")] = torch.ones(1, device="mps")
    with pytest.raises(torch.AcceleratorError, match="index 5 is out of bounds"):
        torch.mps.synchronize()


NEXT = {
    "an mps op": lambda wrong: wrong * 2,
    "a CPU op": lambda wrong: torch.ones(1),
    "item": lambda wrong: wrong.item(),
    "tolist": lambda wrong: wrong.tolist(),
    "torch.mps": lambda wrong: torch.mps.synchronize(),
    "torch.accelerator": lambda wrong: torch.accelerator.synchronize(),
    "the mirror": lambda wrong: torch_ext.mps.synchronize(),
}
if releases.has_streams():
    NEXT["a stream"] = lambda wrong: torch.mps.current_stream().synchronize()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("proceed", NEXT.values(), ids=NEXT)
def test_a_gpu_error_that_our_wait_consumed_is_raised_by_what_comes_next(proceed, mode, bad_lookup):
    synchronize = torch._C._mps_deviceSynchronize
    with profiler.profile(wait_until_completed=True) as prof:
        with mode():
            wrong = bad_lookup()
            with pytest.raises(torch.AcceleratorError, match="out of bounds"):
                proceed(wrong)
        torch.ones(1, device="mps").cos()
    assert totals(prof)["aten::cos"]["calls"] == 1 and "out of bounds" in prof.table()
    assert torch._C._mps_deviceSynchronize is synchronize


def test_a_gpu_error_is_not_lost_with_the_guard_that_it_happened_under(bad_lookup):
    with profiler.profile(wait_until_completed=True):
        with torch.inference_mode():  # it restores the thread's dispatch keys
            wrong = bad_lookup()
        with pytest.raises(torch.AcceleratorError, match="out of bounds"):
            wrong.item()


def test_a_gpu_error_of_the_last_op_is_raised_by_the_stop_and_the_profile_is_kept(bad_lookup):
    with (
        pytest.raises(torch.AcceleratorError, match="out of bounds"),
        profiler.profile(wait_until_completed=True) as prof,
    ):
        bad_lookup()
    assert totals(prof)["aten::index"]["calls"] == 1


def test_a_gpu_error_in_backward_is_raised_before_a_gradient_is_read(bad_lookup):
    weight = torch.ones(2, device="mps", requires_grad=True)
    weight.register_hook(lambda gradient: bad_lookup() is None or None)
    with profiler.profile(wait_until_completed=True), pytest.raises(RuntimeError, match="out of bounds"):
        (weight * 2).sum().backward()
        weight.grad.tolist()


def test_a_gpu_error_at_a_scripts_end_fails_the_command_and_the_profile_is_saved(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch\ntorch.ones(4, device='mps')[torch.tensor([99], device='mps')]"
    )
    words = ["run", "--emulate-mps", "--wait-until-completed", "-o", "job.parquet", "job.py"]
    result = subprocess.run(
        [sys.executable, "-m", "torch_ext", *words], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 1 and "AcceleratorError: index 99" in result.stderr
    assert totals(torch_ext.load(tmp_path / "job.parquet"))["aten::index"]["calls"] == 1


@pytest.mark.emulator
def test_our_waits_run_on_the_serial_queue():
    emulator, x = _native.load("emulator"), torch.ones(2, device="mps")
    waits, off_queue = emulator.synchronize_count(), emulator.synchronize_count_off_queue()
    with profiler.profile(wait_until_completed=True):
        x.neg()
    assert (emulator.synchronize_count(), emulator.synchronize_count_off_queue()) == (waits + 2, off_queue)
    torch.mps.synchronize()
    assert emulator.synchronize_count_off_queue() == off_queue + (releases.installed() < (2, 15))


@pytest.mark.emulator
def test_an_op_that_an_extension_runs_from_the_queue_is_not_waited_for(run_python):
    result = run_python(
        """
        import torch, torch_ext
        torch_ext.mps.emulate()
        run_on_queue, x = torch_ext._native.load("emulator").run_on_queue, torch.ones(2, device="mps")
        with torch_ext.mps.profiler.profile(wait_until_completed=True) as prof:
            run_on_queue(x.neg)
        print(*prof.metadata["notes"], flush=True)
        run_on_queue(lambda: run_on_queue(x.neg))  # what a wait there would have done
        """,
        returncode=-6,
    )
    assert "2 waits were left out" in result.stdout and "already owned by current thread" in result.stderr


def test_a_waited_time_is_labelled_as_including_the_round_trip(tmp_path):
    with profiler.profile(wait_until_completed=True) as prof:
        torch.ones(2, device="mps")
    prof.save(tmp_path / "saved.parquet")
    prof.export_html(tmp_path / "page.html")
    shown = [prof.table(), prof.table(by="device"), torch_ext.load(tmp_path / "saved.parquet").table()]
    assert all("include the round trip" in text for text in [*shown, (tmp_path / "page.html").read_text()])


def test_a_buffer_larger_than_the_device_can_make_counts_as_out_of_memory():
    huge = torch.ones(1, dtype=torch.uint8, device="mps").expand(2**62)
    with (
        pytest.raises(RuntimeError, match="Invalid buffer size"),
        profiler.profile(profile_memory=True) as prof,
    ):
        huge + huge
    assert [row["device"] for row in rows(prof, name="[OutOfMemory]")] == ["mps"]


def tree(step_ns, tick_ns, device):
    step, _ = trainer(device)
    step()
    gc.collect()  # an earlier test's tensor that is freed during the capture would add a row
    _native.load("recorder").use_fake_clock(step_ns, tick_ns)
    try:
        with profiler.profile("interval,event", profile_memory=True) as prof:
            for _ in range(2):
                with torch_ext.annotate("outer"), torch_ext.annotate("inner"):
                    pass
                with torch.autograd.set_multithreading_enabled(False):
                    step()
                prof.step()
    finally:
        _native.load("recorder").use_fake_clock(0)
    assert_well_nested(prof)
    return prof.events.select(["kind", "name", "parent", "lane", "module", "phase", "step"]).to_pylist()


# Apple's counter, read more and less often than it ticks, and a counter that hardly moves at all.
@pytest.mark.parametrize(("step_ns", "tick_ns"), [(15, 1e9 / 24e6), (50, 1e9 / 24e6), (1, 1000)])
@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_spans_nest_under_a_24_mhz_clock_as_under_a_fine_one(step_ns, tick_ns, device):
    assert tree(step_ns, tick_ns, device) == tree(1000, 1, device)
