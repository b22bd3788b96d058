import asyncio
import json
import threading

import numpy as np
import pytest
import torch
from real_perfetto import Perfetto
from support import assert_well_nested, rows, values

import torch_ext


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
