"""A stop takes back our patches, and only ours."""

import contextlib
import functools
import types
from unittest import mock

import pytest
import torch
import transformers
from support import totals, values
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker

import torch_ext
from torch_ext._torch.patching import Undo

PLACES = [
    (transformers.GenerationMixin, "generate"),
    (torch.serialization, "_save"),
    (torch.autograd, "_engine_run_backward"),
    (torch.optim.Optimizer, "_optimizer_step_code"),
    (worker, "_worker_loop"),
]


def wrapper_of(function):
    return functools.wraps(function)(lambda *args, **options: function(*args, **options))


@pytest.mark.parametrize(("owner", "name"), PLACES)
def test_a_patch_that_the_job_makes_during_a_capture_stays(owner, name, monkeypatch):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, original)
    with torch_ext.profile(profile_memory=True, with_workers=True):
        assert getattr(owner, name) is not original
        setattr(owner, name, jobs := wrapper_of(getattr(owner, name)))
    assert getattr(owner, name) is jobs


@pytest.mark.parametrize(("owner", "name"), PLACES)
def test_a_patch_that_the_job_ends_during_a_capture_does_not_come_back(owner, name):
    original = getattr(owner, name)
    with contextlib.ExitStack() as jobs:
        jobs.enter_context(mock.patch.object(owner, name))
        with torch_ext.profile(profile_memory=True, with_workers=True):
            jobs.close()
    assert getattr(owner, name) is original


def test_a_patch_that_the_job_kept_passes_through_and_is_not_counted_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "_save", torch.serialization._save)
    with torch_ext.profile() as first:
        torch.serialization._save = wrapper_of(torch.serialization._save)
        torch.save(torch.ones(2), tmp_path / "a.pt")
    with torch_ext.profile() as second:
        torch.save(torch.ones(3), tmp_path / "a.pt")
    assert values(first, "name", kind="annotation") == values(second, "name", kind="annotation") != []
    assert len(torch.load(tmp_path / "a.pt")) == 3


def test_workers_run_and_are_recorded_under_the_jobs_own_patch_of_their_loop(monkeypatch):
    monkeypatch.setattr(worker, "_worker_loop", worker._worker_loop)
    loader = DataLoader(torch.arange(2), num_workers=1, multiprocessing_context="fork", timeout=60)
    with torch_ext.profile(with_workers=True) as prof:
        worker._worker_loop = wrapper_of(worker._worker_loop)
        assert len(list(loader)) == 2
    assert totals(prof)["DataLoader worker: fetch"]["calls"] == 2 and len(list(loader)) == 2


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_patches_of_ours_may_end_in_either_order(order):
    owner, undos = types.SimpleNamespace(function=(original := lambda: "")), [Undo([]), Undo([])]
    for number, undo in enumerate(undos):
        undo.patch(owner, "function", lambda inner=owner.function, number=number: f"{inner()}{number}")
    kept = owner.function
    undos[order[0]].close()
    assert owner.function() == str(order[1])
    undos[order[1]].close()
    assert owner.function is original and kept() == ""
