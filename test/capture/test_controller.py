"""Profiles that are interrupted, forgotten, or stepped by both an optimizer and the user."""

import ctypes
import signal
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from support import rows, totals, trainer, values
from torch.profiler import schedule

import torch_ext

SOURCE = str(Path(torch_ext.__file__).parent)


class Late(TimeoutError):
    pass


@pytest.fixture
def interrupt():
    """Calls a function, with a signal at the nth distinct line of ours. Says whether that line came."""

    def handler(*_):
        raise Late("the job's time is up")

    def run(function, nth):
        seen = set()

        def trace(frame, event, _):
            if not frame.f_code.co_filename.startswith(SOURCE):
                return None
            if event == "line" and len(seen) <= nth:
                seen.add((frame.f_code.co_filename, frame.f_lineno))
                if len(seen) > nth:
                    signal.raise_signal(signal.SIGUSR1)
            return trace

        sys.settrace(trace)
        try:
            function()
        except Late:
            return True
        finally:
            sys.settrace(None)
        assert len(seen) <= nth, "the job's exception was swallowed"
        return False

    earlier = signal.signal(signal.SIGUSR1, handler)
    yield run
    signal.signal(signal.SIGUSR1, earlier)


def test_an_exception_at_any_line_of_the_first_read_comes_out_and_loses_nothing(interrupt, fake_clock):
    step, _ = trainer()

    def recorded():
        with torch_ext.profile(with_flops=True) as prof:
            step()
        return prof

    step()
    expected = recorded().table("module")
    for nth in range(0, 10_000, 2):
        prof = recorded()
        if not interrupt(lambda prof=prof: prof.table("module"), nth):
            break
        assert prof.table("module") == expected
    assert nth > 300


def test_an_exception_from_another_thread_comes_out_of_a_callback():
    def long_callback(events):
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(threading.get_ident()), ctypes.py_object(Late)
        )
        for _ in range(10**9):
            pass

    with pytest.raises(Late), torch_ext.profile(post_process=[long_callback]) as prof:
        torch.ones(1)
    assert (
        "aten::ones" in totals(prof)
        and "long_callback was skipped: it was interrupted" in prof.metadata["notes"][0]
    )


@pytest.mark.parametrize("options", [{}, {"schedule": lambda _: torch.profiler.ProfilerAction.RECORD}])
def test_a_cell_that_raised_can_be_run_again(options):
    cell, notebook = (
        "prof = torch_ext.profile(**options); prof.start(); work(); prof.stop()",
        globals() | locals(),
    )
    with pytest.raises(ZeroDivisionError):
        exec(cell, notebook := notebook | {"work": lambda: 1 / 0})
    notebook["work"] = lambda: torch.ones(1)
    with pytest.warns(RuntimeWarning, match="earlier profile was still running"):
        exec(cell, notebook)
    assert "aten::ones" in totals(notebook["prof"])


def test_a_forgotten_profile_records_until_another_starts_and_is_then_handed_over():
    ready = []
    torch_ext.profile(on_trace_ready=ready.append).start()
    torch.ones(1)
    with pytest.warns(RuntimeWarning, match="earlier profile"), torch_ext.profile():
        torch.zeros(1)
    assert "aten::ones" in totals(ready[0]) and "aten::zeros" not in totals(ready[0])


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("optimizers", [1, 2])
def test_steps_keep_their_numbers_and_lengths_after_the_ring_overflows(
    marked, optimizers, fake_clock, tmp_path
):
    weights = torch.ones(2, requires_grad=True)
    each = [torch.optim.SGD([weights]) for _ in range(optimizers)]
    with torch_ext.profile(max_bytes=1 << 20, spool=tmp_path / "spool") as prof, torch_ext.annotate("epoch"):
        for number in range(2000):
            with torch_ext.annotate("mine", number=number % 7):
                weights.sum().backward()
            for optimizer in each:
                optimizer.step()
            if marked:
                prof.step()
    for profile in (prof, torch_ext.load(tmp_path / "spool")):
        steps = totals(profile, "step")
        assert profile.dropped and min(steps) > 0 and list(steps) == list(range(min(steps), 2000))
        assert len({step["total_ns"] for step in steps.values()}) == 1
        numbered = [row for row in rows(profile, name="mine") if row["step"] is not None]
        assert [row["attributes"] for row in numbered] == [f'{{"number": {n % 7}}}' for n in steps]


@pytest.mark.filterwarnings("ignore:Profiler won't be using warmup")
@pytest.mark.parametrize(
    ("updates", "plan"),
    [
        (1, {"wait": 1, "warmup": 0, "active": 2}),
        (2, {"wait": 1, "warmup": 1, "active": 2}),
        (3, {"wait": 1, "warmup": 1, "active": 2}),
        (3, {"wait": 0, "warmup": 0, "active": 4}),
        (5, {"wait": 5, "warmup": 1, "active": 1}),
    ],
)
def test_a_schedule_follows_step_and_not_the_optimizer_as_torchs_does(updates, plan):
    step, _ = trainer()

    def stretches(profiler, count):
        found = []

        def note(prof):
            found.append((prof.step_num, count(prof, "aten::linear"), count(prof, "aten::cos")))

        with profiler(schedule=schedule(**plan), on_trace_ready=note) as prof:
            for _ in range(8):
                for _ in range(updates):
                    step()
                torch.ones(1).cos()
                prof.step()
        return [stretch for stretch in found if stretch[1]]

    theirs = stretches(torch.profiler.profile, lambda prof, name: [e.name for e in prof.events()].count(name))
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert stretches(torch_ext.profile, lambda prof, name: len(rows(prof, name=name))) == theirs != []


def test_stretches_that_the_optimizer_had_counted_are_owned_up_to():
    step, _ = trainer()
    ready = []
    with torch_ext.profile(
        schedule=schedule(wait=1, warmup=1, active=1), on_trace_ready=ready.append
    ) as prof:
        for _ in range(7):
            step()
        with pytest.warns(RuntimeWarning, match="has recorded 2 of its stretches by that count"):
            prof.step()
        for _ in range(2):
            torch.ones(1).cos()
            prof.step()
    assert prof.step_num == 3 and len(ready) == 3 and set(values(prof, "step", name="aten::cos")) == {2}


@pytest.mark.parametrize(
    "settings",
    [
        {"wait": 3, "active": 2},
        {"wait": 1200, "active": 1, "repeat": 1},
        {"wait": 0, "active": 1, "skip_first": 7},
    ],
)
def test_looking_ahead_in_torchs_schedule_changes_nothing(settings):
    def stretches(schedule):
        ends = []
        with torch_ext.profile(
            schedule=schedule, on_trace_ready=lambda own: ends.append(own.step_num)
        ) as prof:
            for step in range(settings["wait"] + 30):
                torch.ones(1)
                prof.step()
                if step == 12:
                    prof.step_num = 1
        with pytest.raises(RuntimeError, match="No profile started"):
            prof.step()
        return ends, prof.step_num

    schedule = torch.profiler.schedule(warmup=1, **settings)
    assert stretches(schedule) == stretches(lambda step: schedule(step)) and stretches(schedule)[0]


@pytest.mark.parametrize(
    ("order", "steps"),
    [
        ("aabbbbbb", 8),  # a warm-up, or a frozen first stage
        ("aaabbbccc", 9),
        ("abababab", 4),  # a GAN
        ("ababbbbb", 6),  # one of the two is retired
        ("ababcdcdcd", 5),
        ("********", 8),  # a new optimizer for each step
    ],
)
def test_a_schedule_goes_on_when_an_optimizer_is_retired(order, steps):
    weights = torch.ones(2, requires_grad=True)
    kept = {name: torch.optim.SGD([weights]) for name in "abcd"}
    with torch_ext.profile(schedule=lambda _: torch.profiler.ProfilerAction.NONE) as prof:
        for name in order:
            weights.sum().backward()
            (kept.get(name) or torch.optim.SGD([weights])).step()
    assert prof.step_num == steps
