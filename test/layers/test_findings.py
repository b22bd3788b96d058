"""Each problem is planted in one run and absent from its twin."""

import os
import threading

import pytest
import torch
from support import ALL_OPTIONS, constructed, trainer
from torch import nn

import torch_ext


def found(work, kind):
    with torch_ext.profile(**ALL_OPTIONS) as prof:
        work(prof)
    findings = [finding for finding in prof.findings() if finding.kind == kind]
    assert ("Findings:" in prof.table()) == bool(prof.findings())
    return findings


def assert_planted_only(kind, work):
    (finding,) = found(lambda prof: work(prof, True), kind)
    assert finding.line.startswith(__file__) and finding.remedy and (finding.cost_ns or finding.cost_bytes)
    assert not found(lambda prof: work(prof, False), kind)
    return finding


def test_cpu_fallback(run_python):
    script = """
        import torch, torch_ext
        torch_ext.mps.emulate()
        x = torch.ones(4, 4, device="mps")
        for op in (torch.linalg.eigvals, torch.sin):
            with torch_ext.profile(with_stack=True) as prof:
                for _ in range(10):
                    op(x)
            print([(f.kind, f.line.rpartition("/")[2], "10 times" in f.message) for f in prof.findings()])
    """
    result = run_python(script, env={**os.environ, "PYTORCH_ENABLE_MPS_FALLBACK": "1"})
    assert result.stdout.splitlines() == ["[('cpu_fallback', 'script.py(8): <module>', True)]", "[]"]


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.cpu, torch.nonzero])
def test_synchronizing_in_a_loop(read):
    def work(_, planted):
        total = torch.zeros(1, device="mps")
        for _ in range(20):
            total += 1
            read(total if planted else torch.ones(1))
        read(total)

    assert "20 times" in assert_planted_only("device_sync", work).message


def test_repeated_copies():
    def work(prof, planted):
        nn.Sequential(*(nn.Linear(2, 2) for _ in range(30))).to("mps")
        for _ in range(10):
            for part in torch.ones(8, 2).split(1 if planted else 8):
                part.to("mps").sin()
            prof.step()

    assert_planted_only("repeated_copies", work)


def test_changing_shapes():
    layer = nn.Linear(4, 4).to("mps")

    def work(_, planted):
        for length in range(1, 25):
            layer(torch.ones(length if planted else 8 * (1 + length % 3), 4, device="mps"))

    assert "24 different shapes" in assert_planted_only("changing_shapes", work).message


@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_growing_memory(device):
    step, _ = trainer(device)

    def work(prof, planted):
        history = []
        for _ in range(6):
            history.append(torch.ones(1 << 16, device=device))
            step()
            if not planted:
                del history[:-1]
            prof.step()

    assert assert_planted_only("memory_growth", work).cost_bytes == 5 << 18


def kinds(events):
    return [(finding.kind, finding.cost_ns, finding.line) for finding in constructed(events).findings()]


def test_waiting_for_data():
    def loop(wait):
        loading = {"kind": "annotation", "stack": "train.py(3): main"}
        return [
            event
            for start in range(0, 5 * 10**7, 10**7)
            for event in (
                ("enumerate(DataLoader)#x", start, wait, loading),
                ("aten::mm", start + wait, 10**7 - wait),
            )
        ]

    assert kinds(loop(6 * 10**6)) == [("data_wait", 3 * 10**7, "train.py(3): main")]
    assert kinds(loop(10**6)) == []


def test_waiting_for_a_real_loader_names_the_loop():
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            threading.Event().wait(0.05)
            return index

    (finding,) = found(lambda _: list(torch.utils.data.DataLoader(Slow())), "data_wait")
    assert finding.line.startswith(__file__)


def test_tiny_ops():
    tiny = [("aten::add", start * 5000, 2000, {"stack": "loop.py(7): f"}) for start in range(3000)]
    assert kinds(tiny) == [("tiny_ops", 6 * 10**6, "loop.py(7): f")]
    assert kinds([*tiny, ("aten::mm", 10**9, 10**8)]) == kinds(tiny[:100]) == []


@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_an_ordinary_training_loop_has_no_findings(device):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    with torch_ext.profile(**ALL_OPTIONS) as prof:
        for _ in range(10):
            model(torch.ones(2, 4, 16).to(device)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert prof.findings() == []
