"""An estimate leaves the process as it found it, and nothing that it starts runs for real."""

import copy
import functools
import importlib
import multiprocessing
import os
import queue
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import torch_ext


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def state_of(model, optimizer):
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    return (
        [
            (name, id(t), type(t), t.dtype, t.tolist(), t.requires_grad, t.grad_fn, id(t.grad), t._version)
            for name, t in tensors
        ],
        [(id(m), type(m), m.training, len(m._forward_hooks), sorted(vars(m))) for m in model.modules()],
        [(dict(vars(t)), dict(t._backward_hooks or {})) for _, t in tensors],
        optimizer.param_groups[0]["lr"],
    )


CHANGES = {
    "tie": lambda m, _: setattr(m[1], "weight", m[0].weight),
    "data": lambda m, _: setattr(m[0].weight, "data", torch.zeros(4, 4)),
    "cast": lambda m, _: m.half(),
    "cast buffers": lambda m, _: m[2].to(torch.bfloat16),
    "to_empty": lambda m, _: m.to_empty(device="cpu"),
    "weight_norm": lambda m, _: nn.utils.parametrizations.weight_norm(m[0]),
    "replace a layer": lambda m, _: m.__setitem__(0, nn.Linear(4, 4)),
    "load": lambda m, _: m.load_state_dict({"0.weight": torch.ones(4, 4)}, strict=False, assign=True),
    "initialize": lambda m, _: nn.init.zeros_(m[0].weight),
    "freeze": lambda m, _: m.eval().requires_grad_(False),
    "running statistics": lambda m, _: m[2](torch.randn(3, 4)),
    "join a graph": lambda m, _: m[2].running_var.add_(torch.ones(4, requires_grad=True)),
    "hooks": lambda m, _: (m[0].register_forward_hook(print), m[0].weight.register_hook(print)),
    "gradient": lambda m, _: setattr(m[0].weight, "grad", torch.ones(4, 4)),
    "attribute": lambda m, _: setattr(m[0].weight, "mask", torch.ones(4)),
    "numpy": lambda m, _: m[2].running_var.numpy().fill(7),
    "storage": lambda m, _: m[0].weight.untyped_storage().resize_(0),
    "zero_grad": lambda _, optimizer: optimizer.zero_grad(),
    "scheduler": lambda _, optimizer: torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_older_model_is_left_as_it_was(change):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False))
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.randn(3, 4)).sum().backward()
    before, gradients = state_of(model, optimizer), [each.grad for each in model.parameters()]
    try:
        torch_ext.estimate(lambda: CHANGES[change](model, optimizer))
    except RuntimeError as error:
        assert "Build the model inside the function" in f"{error} {error.__cause__}"
    assert state_of(model, optimizer) == before and gradients
    assert type(model(torch.randn(3, 4))) is torch.Tensor


def test_an_older_transformer_keeps_its_embeddings_and_its_configuration():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=50)
    model = transformers.GPT2LMHeadModel(config)
    before = copy.deepcopy(model.state_dict())

    def function():
        model.config.use_cache = False
        model.resize_token_embeddings(60, mean_resizing=False)

    with pytest.raises(RuntimeError, match="Build the model inside"):
        torch_ext.estimate(function)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.config.use_cache and model.config.vocab_size == 50


LIBRARY = """
import functools, torch
from torch import save
TABLE, MASK, MASKS = {table}, None, {{}}
class Rotary:
    angles = {{}}
@functools.lru_cache
def cached():
    return torch.ones(100, 100)
def total():
    global MASK
    MASK = torch.ones(100, 100) if MASK is None else MASK
    kept = [each.setdefault(1, torch.ones(100, 100)) for each in (MASKS, Rotary.angles)]
    return (TABLE + cached() + MASK + sum(kept)).sum()
"""


@pytest.mark.parametrize("table", ["1", "torch.ones(100, 100)"])
@pytest.mark.parametrize("is_imported", [True, False])
def test_a_library_works_and_saves_after_an_estimate(is_imported, table, tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY.format(table=table))

    def function():
        library = importlib.import_module("library")
        library.save(library.total(), "total.pt")

    try:
        if is_imported:
            importlib.import_module("library")
        torch_ext.estimate(function)
        assert not os.path.exists("total.pt")
        function()
    finally:
        sys.modules.pop("library", None)
    assert torch.load("total.pt").item() == 50000


def test_a_module_that_makes_its_folder_and_its_log_at_import_does_so_again(run_python, tmp_path):
    (tmp_path / "setup_run.py").write_text(
        "import logging, os\nos.makedirs('out')\n"
        "logging.basicConfig(filename='out/log', format='%(message)s')"
    )
    source = """
        import logging, torch, torch_ext
        def train():
            import setup_run
            torch.save(torch.ones(2), "out/model.pt")
            logging.error("saved")
        torch_ext.estimate(train)
        train()
    """
    run_python(source)
    assert (tmp_path / "out/log").read_text() == "saved\n" and torch.load("out/model.pt").tolist() == [1, 1]


def test_older_helpers_of_a_training_loop_work_for_real_afterwards():
    class Tracker:
        def __init__(self):
            self.models, self.last = [], None

    scaler, generator, tracker = torch.amp.GradScaler("cpu"), torch.Generator().manual_seed(1), Tracker()
    orders = []

    def function():
        tracker.models.append(model := nn.Linear(2, 2))
        loss = sum(each(torch.ones(2)).sum() for each in tracker.models)
        scaler.scale(loss + (0 if tracker.last is None else tracker.last)).backward()
        scaler.step(torch.optim.SGD(model.parameters())), scaler.update()
        tracker.last = loss.detach()
        orders.append(torch.randperm(20, generator=generator).tolist())

    torch_ext.estimate(function)
    function()
    assert len(tracker.models) == 1 and type(tracker.last) is torch.Tensor
    assert orders[1] == torch.randperm(20, generator=torch.Generator().manual_seed(1)).tolist()


def test_a_tensor_that_was_kept_cannot_make_a_real_run_fake():
    kept = []
    torch_ext.estimate(lambda: kept.append(torch.ones(3)))
    with pytest.raises(RuntimeError, match=r"made by torch_ext\.estimate"):
        torch.ones(3) + kept[0]


def test_a_later_run_draws_the_same_numbers():
    def draw():
        return torch.randperm(9).tolist(), random.random(), np.random.rand()

    def seed():
        torch.manual_seed(1), random.seed(1), np.random.seed(1)

    expected = seed() or draw()
    seed()
    torch_ext.estimate(lambda: (draw(), torch.set_default_dtype(torch.float64)))
    assert draw() == expected and torch.get_default_dtype() == torch.float32


def test_every_patch_is_taken_back():
    owners = [torch, torch.Tensor, nn.Module, torch.UntypedStorage, torch.serialization, os, threading.Thread]
    torch_ext.estimate(lambda: None)
    before = [dict(vars(owner)) for owner in owners]
    torch_ext.estimate(lambda: None)
    for owner, members in zip(owners, before, strict=True):
        assert {name: id(value) for name, value in vars(owner).items()} == {
            name: id(value) for name, value in members.items()
        }


def train(*_):
    model = nn.Linear(1024, 1024, bias=False)
    model(torch.ones(1024)).sum().backward()
    torch.save(model.state_dict(), "model.pt")


def joined(thread):
    thread.start(), thread.join()


@pytest.mark.parametrize(
    "start",
    [
        lambda _: joined(threading.Thread(target=train)),
        lambda _: threading.Thread(target=lambda: (time.sleep(0.2), train())).start(),
        lambda _: threading.Timer(0.2, train).start(),
        lambda _: joined(threading.Thread(target=lambda: joined(threading.Thread(target=train)))),
        lambda pool: pool.submit(train),
        lambda _: ThreadPoolExecutor(1).submit(train).result(),
    ],
)
def test_training_on_a_thread_is_estimated(start):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        estimate = torch_ext.estimate(functools.partial(start, pool))
        assert estimate.peak_memory()["cpu"] == pytest.approx(8 << 20, rel=0.01)
        assert not os.path.exists("model.pt")
        pool.submit(train).result()
    assert torch.load("model.pt")["weight"].any()


def test_a_worker_thread_that_outlives_the_estimate_works_for_real():
    tasks, is_awake = queue.Queue(), threading.Event()

    def work():
        for task in iter(tasks.get, None):
            task()

    worker = threading.Thread(target=work)
    torch_ext.estimate(worker.start)
    tasks.put(is_awake.set), is_awake.wait()
    torch_ext.estimate(
        lambda: (tasks.put(train), tasks.put(None), worker.join())
    )  # it is no part of this one
    assert torch.load("model.pt")["weight"].any()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # its SystemExit
def test_a_daemon_that_still_trains_is_stopped_and_never_saves():
    has_begun = threading.Event()

    def forever():
        try:
            while True:
                train(), has_begun.set()
        finally:
            open("model.pt", "wb").close()

    daemon = threading.Thread(target=forever, daemon=True)
    estimate = torch_ext.estimate(lambda: (daemon.start(), has_begun.wait()))
    daemon.join(60)
    assert not daemon.is_alive() and not os.path.exists("model.pt") and "was stopped" in estimate.table()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_refusal_on_a_thread_or_one_that_is_caught_is_not_lost():
    with pytest.raises(RuntimeError, match="needs real values"):
        torch_ext.estimate(lambda: joined(threading.Thread(target=lambda: torch.randn(3).tolist())))

    def function():
        with pytest.raises(RuntimeError):
            torch.randn(3).tolist()

    assert "caught this error" in torch_ext.estimate(function).table()


@pytest.mark.parametrize(
    "start",
    [
        lambda: torch.multiprocessing.spawn(train),
        lambda: multiprocessing.get_context("fork").Process(target=train).start(),
        lambda: ProcessPoolExecutor(1).submit(train),
        lambda: os.fork() or os._exit(0),
        lambda: subprocess.run([sys.executable, "-c", ""]),
        lambda: os.system("python3 -c ''"),
    ],
)
def test_another_python_process_is_refused_before_it_starts(start):
    with pytest.raises(RuntimeError, match=r"test_process\.py\(\d+\).*starts another process"):
        torch_ext.estimate(start)
    assert multiprocessing.active_children() == [] and not os.path.exists("model.pt")
