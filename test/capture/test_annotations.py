import asyncio
import copy
import inspect
import json
import signal
import threading

import numpy as np
import pytest
import torch
from real_perfetto import Perfetto
from support import assert_well_nested, rows, values
from torch._dynamo.testing import CompileCounter

import torch_ext
from torch_ext.debug import profiler as xp


def test_decorator_keeps_the_function_and_its_exceptions():
    @torch_ext.annotate("countdown")
    def countdown(n):
        """Counts."""
        return countdown(n - 1) if n else 1 / n

    with torch_ext.profile() as prof, pytest.raises(ZeroDivisionError):
        countdown(2)
    assert (countdown.__name__, countdown.__doc__) == ("countdown", "Counts.")
    assert values(prof, "parent", name="countdown", unfinished=False) == [None, 0, 1]


def test_attributes_are_json_and_hold_no_tensor():
    class Unprintable:
        def __str__(self):
            raise ValueError

    attributes = {"text": "x", "n": np.int64(3), "t": torch.ones(2), "inf": float("inf"), "u": Unprintable()}
    with torch_ext.profile() as prof, torch_ext.annotate("a", **attributes):
        pass
    assert json.loads(values(prof, "attributes")[0]) == {
        "text": "x",
        "n": 3,
        "t": "Tensor([2], torch.float32)",
        "inf": "inf",
        "u": "<Unprintable>",
    }


def test_a_bare_decorator_is_refused():
    with pytest.raises(TypeError, match="must be a str, not function"):
        torch_ext.annotate(lambda: None)


def test_spans_across_asyncio_tasks_keep_their_own_times(fake_clock, tmp_path):
    @torch_ext.annotate("task")
    async def task():
        await asyncio.sleep(0)

    async def main():
        await asyncio.gather(*(task() for _ in range(1500)))

    with torch_ext.profile() as prof:
        asyncio.run(main())
    assert values(prof, "duration_ns", name="task") == [1500 * 1000] * 1500
    assert prof.dropped == 0
    assert_well_nested(prof)
    prof.export_chrome_trace(tmp_path / "t.json")
    with Perfetto(tmp_path / "t.json") as trace:
        assert not trace.problems()
        assert trace.query("select count(*) n from slice") == [(1500,)]


@pytest.mark.parametrize("span", [torch_ext.annotate, torch.profiler.record_function])
def test_a_generator_may_cross_other_spans_and_end_on_another_thread(span):
    def generate():
        with span("generator"):
            yield

    with torch_ext.profile() as prof:
        generator = generate()
        with span("first"):
            next(generator)
        with span("second"):
            finisher = threading.Thread(target=lambda: list(generator))
            finisher.start()
            finisher.join()
    first, generated, second = rows(prof, kind="annotation", unfinished=False)
    assert first["start_ns"] < generated["start_ns"] < second["start_ns"]
    assert 0 < generated["start_ns"] + generated["duration_ns"] - second["start_ns"] < second["duration_ns"]
    assert_well_nested(prof)


def test_spans_that_straddle_the_start_or_the_stop():
    early, late = torch_ext.annotate("early"), torch_ext.annotate("late")
    early.__enter__()
    with torch_ext.profile() as prof:
        early.__exit__(None, None, None)
        late.__enter__()
        torch.ones(1)
    with torch_ext.profile() as following:
        late.__exit__(None, None, None)
    assert [(row["name"], row["unfinished"]) for row in rows(prof, kind="annotation")] == [("late", True)]
    assert values(prof, "parent", name="aten::ones") == [0]
    assert "1 unfinished" in prof.table()
    assert len(following.events) == 0


CLASSES = [(torch_ext.annotate, "annotation"), (xp.Trace, "annotation"), (xp.StepTrace, "step")]


def logging_subclass(base):
    class Logged(base):
        def __init__(self, log, name, **kwargs):
            self.log, self._name, self._number = log, None, None
            super().__init__(f"my/{name}", **kwargs)

        def __enter__(self):
            self.log.append(f"enter {self.name}")
            return super().__enter__()

        def __exit__(self, kind, value, traceback):
            super().__exit__(kind, value, traceback)
            self.log.append("exit")

    return Logged


@pytest.mark.parametrize("base, kind", CLASSES)
def test_a_subclass_has_its_own_arguments_attributes_and_methods(base, kind):
    log, subclass = [], logging_subclass(base)

    @subclass(log, "function")
    def function():
        pass

    @subclass(log, "generator")
    def generator():
        yield

    def job():
        with subclass(log, name="block", size=2) as span:
            assert type(span) is subclass and span.log is log
        function()
        list(generator())

    job()
    with torch_ext.profile() as prof:
        job()
    names = ["my/block", "my/function", "my/generator"]
    assert log == [entry for name in names for entry in (f"enter {name}", "exit")] * 2
    assert values(prof, "name", kind=kind, unfinished=False) == names
    assert json.loads(values(prof, "attributes", name="my/block")[0]) == {"size": 2}
    assert list(inspect.signature(subclass).parameters) == ["log", "name", "kwargs"]


@pytest.mark.parametrize("base, kind", CLASSES)
def test_every_way_of_making_a_span_gives_an_instance(base, kind):
    class Bare(base):
        pass

    spans = [base("a", self=1, cls=2), base(name="a"), Bare("a"), copy.copy(base("a"))]
    with torch_ext.profile() as prof:
        for span in spans:
            assert isinstance(span, base) and isinstance(span, xp.Trace)
            with span:
                pass
    assert values(prof, "name", kind=kind) == ["a"] * 4
    for arguments in [(), (3,), ("a", 1, 2)]:
        with pytest.raises(TypeError):
            base(*arguments)


def test_a_step_is_numbered_however_the_number_is_given():
    with torch_ext.profile() as prof:
        for step in (
            xp.StepTrace("a", step_num=3),
            xp.StepTrace("a", 5),
            logging_subclass(xp.StepTrace)([], "a", step_num=np.int64(8)),
        ):
            with step:
                pass
    assert values(prof, "step", kind="step") == [3, 5, 8]


@pytest.mark.parametrize("base", [xp.Trace, xp.StepTrace])
def test_a_subclass_runs_under_the_compiler_with_no_break_or_recompilation(base):
    class Doubling(base):
        def __init__(self, name, **kwargs):
            super().__init__(name, **kwargs)
            self.factor = 1

        def __enter__(self):
            self.factor = 2
            return super().__enter__()

    @Doubling("decorated")
    def function(x):
        with Doubling("inner", size=1) as span, base(name="plain"):
            return x * span.factor

    counter = CompileCounter()
    compiled = torch.compile(lambda x: function(x), backend=counter, fullgraph=True)
    assert compiled(torch.ones(1)).item() == 2
    with torch_ext.profile() as prof:
        assert compiled(torch.ones(1)).item() == 2
    assert counter.frame_count == 1 and not rows(prof, name="inner")


def test_a_graph_break_inside_a_subclass_leaves_no_span_open():
    log, subclass = [], logging_subclass(xp.Trace)

    def function(x):
        with subclass(log, "around"):
            torch._dynamo.graph_break()
            return x + 1

    compiled = torch.compile(function, backend="eager")
    with torch_ext.profile() as prof:
        assert [compiled(torch.ones(1)).item() for _ in range(2)] == [2, 2]
    assert log == ["enter my/around", "exit"] * 2 and not rows(prof, unfinished=True)


def test_a_time_out_while_an_attribute_is_worded_reaches_the_job():
    def time_out(*_):
        raise TimeoutError("the job's")

    class Slow:
        def __str__(self):
            signal.raise_signal(signal.SIGUSR1)

    earlier = signal.signal(signal.SIGUSR1, time_out)
    try:
        with torch_ext.profile(), pytest.raises(TimeoutError), torch_ext.annotate("a", value=Slow()):
            pass
    finally:
        signal.signal(signal.SIGUSR1, earlier)
