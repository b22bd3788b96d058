import json
import time

import pytest
import torch
from cli import made_up
from cli.made_up import MS
from support import constructed

import torch_ext


@pytest.fixture
def diff(cli):
    def run(before, after, *words):
        before.save("a.parquet")
        after.save("b.parquet")
        return cli("diff", "a.parquet", "b.parquet", *words)

    return run


@pytest.fixture
def gate(diff):
    def run(before, after, limit="10%"):
        status, out, _ = diff(before, after, "--fail-above", limit, "--json")
        found = {(each["scope"], each["name"]) for each in json.loads(out)["regressions"]}
        assert status == bool(found)
        return found

    return run


def test_figures_are_per_step_whatever_the_number_of_steps(diff):
    after = made_up.training(steps=300, slower={"aten::op_a1": 4}, size=2048)
    result = json.loads(diff(made_up.training(steps=6), after, "--json").out)
    assert result["total"]["time_ns"] == {"before": 11_020_000, "after": 14_020_000}
    assert result["peak_memory"] == {"cpu": {"before": 10_240, "after": 20_480}}
    assert result["ops"][0] == {
        "name": "aten::op_a1",
        "time_ns": {"before": MS, "after": 4 * MS},
        "device_ns": {"before": 0, "after": 0},
        "calls": {"before": 1, "after": 1},
        "bytes": {"before": 1024, "after": 2048},
    }
    assert [(row["name"], row["time_ns"]["after"]) for row in result["modules"][:3]] == [
        ("net", 13_020_000),
        ("net.a", 8_010_000),
        ("net.a.1", 4_002_000),
    ]


def test_the_text_names_what_failed(diff):
    before, after = made_up.training(), made_up.training(slower={"aten::op_a1": 4})
    assert diff(before, after).status == 0
    status, out, _ = diff(before, after, "--fail-above", "10")
    assert status == 1
    assert out.splitlines()[-3:] == [
        "- the step: 11.0 ms -> 14.0 ms (+27.2%)",
        "- op aten::op_a1: 1.00 ms -> 4.00 ms (+300.0%)",
        "- module net.a.1: 1.00 ms -> 4.00 ms (+299.4%)",
    ]


@pytest.mark.parametrize("with_steps", [True, False])
def test_bursts_of_noise_neither_fail_the_gate_nor_hide_a_regression(gate, with_steps):
    def run(seed, noise, **slower):
        return made_up.training(16, slower, noise, seed, with_steps=with_steps)

    for seed in range(5):
        assert gate(run(seed, 0), run(seed, 0.2)) == set()
        assert ("op", "aten::op_b0") in gate(run(seed, 0.2), run(seed + 9, 0.2, **{"aten::op_b0": 3}))


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({"slower": {"all": 1.08}}, set()),
        ({"slower": {"all": 0.5}}, set()),
        ({"slower": {"all": 1.15}}, {("total", "")}),
        ({"slower": {"aten::op_a0": 1.3}}, set()),  # under a twentieth of the step
        ({"slower": {"aten::op_a0": 1.7}}, {("op", "aten::op_a0"), ("module", "net.a.0")}),
        ({"idle_ms": 3}, {("total", "")}),
        ({"size": 1200}, {("memory", "cpu")}),
    ],
)
def test_what_fails_the_gate(gate, change, found):
    assert gate(made_up.training(), made_up.training(**change)) == found


def test_a_profile_with_no_ops_cannot_pass(diff):
    with torch_ext.profile() as idle:
        pass
    status, _, err = diff(made_up.training(), idle, "--fail-above", "10%")
    assert status == 2 and "b.parquet holds no ops" in err
    assert "Only one profile has steps" in diff(made_up.training(), idle).out


def test_a_real_model_against_itself_and_with_extra_work(gate, fake_clock):
    class Repeated(torch.nn.Module):
        def forward(self, x):
            for _ in range(self.times):
                x = x.sin()
            return x

    def run(times):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), Repeated())
        model[1].times, optimizer = times, torch.optim.SGD(model.parameters(), 0.1)
        with torch_ext.profile() as profile:
            for _ in range(6):
                model(torch.ones(4)).sum().backward()
                optimizer.step()
        return profile

    assert gate(run(1), run(1)) == set()
    assert {("total", ""), ("module", "Sequential.1")} <= gate(run(1), run(9))


def with_steps_of(milliseconds):
    """Each step is one op of 1 ms, and a wait."""
    events, now = [], 0
    for step, length in enumerate(int(each * MS) for each in milliseconds):
        events += [
            (f"ProfilerStep#{step}", now, length, {"kind": "step", "step": step}),
            ("aten::mm", now + 1, MS),
        ]
        now += length
    return constructed(events)


@pytest.mark.parametrize(
    ("stalled", "extra_ms", "result", "words"),
    [
        (range(2, 21, 3), 200, "failed", "a stall every 3 steps"),
        (range(1, 21, 2), 10, "failed", "a stall every 2 steps"),
        (range(4, 21, 5), 15, "failed", "a stall every 5 steps"),
        ((2, 7, 9, 17), 200, "failed", "a stall in 4 steps"),
        ((2, 7, 9, 17), 30, "inconclusive", "a few slow steps that follow no pattern"),
        ((6,), 200, "inconclusive", "mean step is 50% longer"),
        (range(5, 18), 20, "inconclusive", "its times vary too much"),
        (range(4, 21, 5), 7, "passed", "Passed"),
    ],
)
def test_stalls_fail_and_noise_is_inconclusive(diff, stalled, extra_ms, result, words):
    before, after = (
        with_steps_of([20 + more * (step in stalled) for step in range(21)]) for more in (0, extra_ms)
    )
    status, out, _ = diff(before, after, "--fail-above", "10%")
    assert status == (result == "failed") and words in out and f"\n{result.capitalize()}: " in out
    report = json.loads(diff(before, after, "--fail-above", "10%", "--json").out)
    assert report["result"] == result and bool(report["inconclusive"]) == (result == "inconclusive")
    assert json.loads(diff(after, after, "--fail-above", "10%", "--json").out)["result"] != "failed"


def counted_run(steps=6, width=8, pause=0.0, extra=False, **options):
    model = torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.Linear(width, 1))
    optimizer = torch.optim.Adam(model.parameters())
    with torch_ext.profile(
        **{"profile_memory": True, "with_flops": True, "with_python": True} | options
    ) as profile:
        for _ in range(steps):
            time.sleep(pause)
            loss = model(torch.ones(4, 8)).sum()
            (loss.view(1) if extra else loss).backward()
            optimizer.step()
    return profile


def test_counts_alone_never_flake(diff):
    def result(after, metric="calls,bytes,flops"):
        status, out, _ = diff(counted_run(), after, "--metric", metric, "--json")
        report = json.loads(out)
        assert status == bool(report["regressions"]) and "time_ns" not in out
        return report, {each["measure"] for each in report["regressions"]}

    same, grown = result(counted_run(steps=9, pause=0.02))
    pairs = [row[name] for row in (same["total"], *same["ops"], *same["modules"]) for name in same["total"]]
    assert not grown and all(pair["before"] == pair["after"] for pair in pairs)
    assert all(pair["before"] for pair in same["total"].values())
    assert result(counted_run(width=16))[1] == {"bytes", "flops"}
    assert result(counted_run(width=16), "calls")[1] == set()
    assert result(counted_run(extra=True))[1] == {"calls"}
    assert (
        diff(counted_run(), counted_run(extra=True), "--metric", "calls", "--fail-above", "10%").status == 0
    )


def test_a_metric_that_is_unknown_or_was_not_recorded(diff):
    status, _, err = diff(counted_run(), counted_run(profile_memory=False), "--metric", "bytes")
    assert status == 2 and "b.parquet: --metric bytes needs" in err and "--profile-memory" in err
    assert "'speed' is not one of" in diff(counted_run(), counted_run(), "--metric", "calls,speed").err


def stack_of(layers, **options):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with torch_ext.profile(**{"level": "layers"} | options) as profile:
        for _ in range(4):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    return profile


@pytest.mark.parametrize("metric", ["calls", "time,calls"])
def test_calls_of_layers_are_those_of_modules(diff, metric):
    status, out, _ = diff(stack_of(1), stack_of(8), "--metric", metric)
    assert status == 1 and "- the step, in calls: 2 -> 9" in out and "Module calls" in out
    assert diff(stack_of(8), stack_of(8), "--metric", metric).status == 0


def test_a_gate_that_compared_nothing_does_not_pass(diff):
    def refusal(before, after, *words):
        status, _, err = diff(before, after, *words)
        assert status == 2
        return err

    bare = stack_of(1, with_modules=False), stack_of(8, with_modules=False)
    assert "no calls to compare" in refusal(*bare, "--metric", "calls")
    assert "Only b.parquet was recorded" in refusal(
        stack_of(1, level="ops"), stack_of(8), "--metric", "calls"
    )
    untimed, timed = constructed([("aten::add", 0, 0)]), constructed([("aten::add", 0, 5)])
    assert "no time to compare" in refusal(timed, untimed, "--fail-above", "10%")
    for metric in ("bytes", "flops"):
        assert f"no {metric} to compare" in refusal(timed, timed, "--metric", metric)
    status, out, _ = diff(timed, timed, "--metric", "calls,flops")
    assert status == 0 and "no flops figure to compare" in out
