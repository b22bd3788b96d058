"""Calls and annotations that end out of order on one thread."""

import asyncio
import contextlib
import threading

import greenlet
import pytest
import torch
from support import assert_well_nested, rows, totals, values
from torch import nn

import torch_ext

X = torch.ones(4, requires_grad=True)


def pause():
    greenlet.getcurrent().parent.switch()


class Pausing(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        x = self.op(x)
        pause()
        return self.op(x)


class Left(nn.Sequential):
    pass


class Right(nn.Sequential):
    pass


def take_turns(*functions, between=lambda: None):
    tasks, results = [greenlet.greenlet(function) for function in functions], []
    for task in tasks:
        task.switch(X)
        between()
    for task in tasks:
        results.append(task.switch())
        between()
    return results


def two_models():
    return Left(Pausing(torch.sin)), Right(Pausing(torch.cos))


def test_each_op_has_the_layer_and_the_parent_of_its_own_greenlet():
    with torch_ext.profile() as prof:
        take_turns(*two_models(), between=X.tan)
        X.exp()
    events = rows(prof)
    for op, layer, count in (("sin", "Left.0", 2), ("cos", "Right.0", 2), ("tan", None, 4), ("exp", None, 1)):
        own = rows(prof, name=f"aten::{op}")
        assert [row["module"] for row in own] == [layer] * count
        assert [row["parent"] and events[row["parent"]]["name"] for row in own] == [layer] * count
        assert {row["phase"] for row in own} == {layer and "forward"}
    assert {row["calls"] for row in totals(prof, "module").values()} == {1}
    assert not any(row["lane"] or row["unfinished"] for row in events)
    assert_well_nested(prof)
    assert greenlet.gettrace() is None


@pytest.mark.parametrize("level", ["ops", "layers"])
def test_a_layer_is_not_charged_for_the_time_of_other_greenlets(fake_clock, level):
    def busy():
        for _ in range(1000):
            with torch_ext.annotate("elsewhere"):
                pass

    with torch_ext.profile(level=level) as prof:
        results = take_turns(*two_models(), between=busy)
        sum(results).sum().backward()
    assert set(values(prof, "module", name="elsewhere")) == {None}
    assert all(row["forward_ns"] < 100_000 and row["calls"] == 1 for row in totals(prof, "module").values())
    for node, layer in (("SinBackward0", "Left.0"), ("CosBackward0", "Right.0"), ("AddBackward0", None)):
        assert values(prof, "module", name=f"autograd::engine::evaluate_function: {node}") == [layer] * 2


def test_a_switch_inside_an_op_leaves_the_other_greenlets_out_of_it():
    class Fetch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            pause()
            return x.sin()

    class Remote(nn.Module):
        def forward(self, x):
            return Fetch.apply(x)

    # In turn, since torch's own state of a thread breaks if two such calls end out of order.
    with torch_ext.profile() as prof:
        take_turns(Left(Remote()), between=X.tan)
        take_turns(Right(Remote()), between=X.tan)
    assert values(prof, "module", name="aten::sin") == ["Left.0", "Right.0"]
    assert (
        set(values(prof, "module", name="aten::tan"))
        == set(values(prof, "parent", name="aten::tan"))
        == {None}
    )
    assert totals(prof)["Fetch"]["calls"] == 2


def test_greenlets_of_another_thread_and_one_that_is_killed():
    def work():
        doomed = greenlet.greenlet(Left(Pausing(torch.tanh)))
        doomed.switch(X)
        take_turns(Right(Pausing(torch.cos)))
        doomed.throw()
        X.exp()
        done.set()
        stopped.wait()
        take_turns(lambda _: pause())
        tracers.append(greenlet.gettrace())

    done, stopped, tracers, thread = threading.Event(), threading.Event(), [], threading.Thread(target=work)
    with torch_ext.profile() as prof:
        thread.start()
        assert done.wait(120)
    stopped.set()
    thread.join()
    assert values(prof, "module", kind="op") == ["Left.0", "Right.0", "Right.0", None]
    assert tracers == [None]


@pytest.mark.parametrize("when", ["before", "during", "during, in a chain"])
def test_the_jobs_own_tracer_sees_every_switch_and_stays(when):
    switches, earlier = [], None

    def tracer(*args):
        switches.append(args[0])
        if "chain" in when:
            earlier(*args)

    try:
        if when == "before":
            greenlet.settrace(tracer)
        with torch_ext.profile() as prof:
            nn.Identity()(X)
            if when != "before":
                earlier = greenlet.settrace(tracer)
            take_turns(*two_models())
        assert switches == ["switch"] * 8 and greenlet.gettrace() is tracer
    finally:
        greenlet.settrace(None)
    assert values(prof, "module", kind="op") == ["Left.0", "Right.0"] * 2


def test_a_call_that_pauses_in_one_capture_and_goes_on_in_the_next_leaves_no_trace():
    task = greenlet.greenlet(Left(Pausing(torch.sin)))
    with torch_ext.profile():
        task.switch(X)
    with torch_ext.profile() as prof:
        take_turns(Right(Pausing(torch.cos)), between=lambda: task.dead or task.switch())
        X.exp()
    assert values(prof, "module", kind="op") == ["Right.0", None, "Right.0", None]


@pytest.mark.parametrize("level", ["ops", "layers"])
def test_an_annotation_that_outlasts_its_layer_is_not_charged_to_it(fake_clock, level):
    @torch_ext.annotate("stream")
    def stream():
        yield from range(2)

    class Reader(nn.Module):
        def forward(self, source):
            return next(source)

    with torch_ext.profile(level=level) as prof:
        Reader()(source := stream())
        for _ in range(1000):
            with torch_ext.annotate("elsewhere"):
                pass
        list(source)
    assert totals(prof, "module")["Reader"]["total_ns"] < 100_000 < totals(prof)["stream"]["total_ns"]


def test_tasks_keep_their_layers_and_an_asynchronous_generator_gets_one_whole_span():
    received = []

    @torch_ext.annotate("tokens")
    async def tokens(model):
        try:
            while True:
                await asyncio.sleep(0)
                with contextlib.suppress(KeyError):
                    received.append((yield model(X)))
        finally:
            X.exp()

    async def request(model):
        source = tokens(model)
        await source.asend(None)
        await source.asend("more")
        await source.athrow(KeyError())
        await source.aclose()

    async def serve():
        await asyncio.gather(request(Left(nn.Tanh())), request(Right(nn.Sigmoid())))

    with torch_ext.profile() as prof:
        asyncio.run(serve())
    assert received == ["more"] * 2
    assert values(prof, "module", name="aten::tanh") == ["Left.0"] * 3
    assert values(prof, "module", name="aten::sigmoid") == ["Right.0"] * 3
    spans = zip(rows(prof, name="tokens"), rows(prof, name="aten::exp"), strict=True)
    assert all(
        span["start_ns"] < last["start_ns"] < span["start_ns"] + span["duration_ns"] for span, last in spans
    )


def test_an_asynchronous_generator_that_is_left_open_is_closed_once(caplog):
    closed, kept = [], []

    @torch_ext.annotate("tokens")
    async def tokens():
        try:
            yield
        finally:
            await asyncio.sleep(0)
            closed.append(True)

    async def leave_open():
        kept.append(tokens())
        await anext(kept[0])

    with torch_ext.profile() as prof:
        asyncio.run(leave_open())
    assert closed == [True] and not caplog.records and values(prof, "unfinished", name="tokens") == [False]
