import sys
import threading
import time
import warnings

import numpy as np
import pytest
import torch

from torch_ext import _native
from torch_ext.mps import ConcurrentUseWarning, UploadRaceWarning

pytestmark = [pytest.mark.emulator, pytest.mark.filterwarnings("error")]
each_size = pytest.mark.parametrize(
    "size", [4, 100_000]
)  # a small source is saved at once, a large one lazily


@pytest.fixture(autouse=True)
def idle_stream():
    torch.mps.synchronize()


def recorded(event):
    event.record()
    return event


def poll():
    event = recorded(torch.mps.Event())
    assert not event.query()
    while not event.query():
        pass


SYNCHRONIZATIONS = {
    "torch.mps": torch.mps.synchronize,
    "torch.accelerator": torch.accelerator.synchronize,
    "mps event": lambda: recorded(torch.mps.Event()).synchronize(),
    "generic event": lambda: recorded(torch.Event("mps")).synchronize(),
    "polling": poll,
    "download": lambda: torch.ones(1, device="mps").cpu(),
    "upload": lambda: torch.ones(1).to("mps"),
    "item": lambda: torch.ones(1, device="mps").item(),
    "nonzero": lambda: torch.ones(1, device="mps").nonzero(),
}


@each_size
@pytest.mark.parametrize("synchronize", SYNCHRONIZATIONS.values(), ids=SYNCHRONIZATIONS)
def test_a_download_arrives_at_the_next_synchronization(synchronize, size):
    source, target = torch.full((size,), 7.0, device="mps"), torch.full((size,), -1.0)
    target.copy_(source, non_blocking=True)
    (source * 2).clone().sum()
    assert target.eq(-1).all()
    synchronize()
    assert target.eq(7).all()


@each_size
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.add_(1),
        lambda x: x[1:].zero_(),
        lambda x: torch.neg(x, out=x),
        lambda x: x.copy_(x * 2),
        lambda x: torch._foreach_mul_([x], 3),
        lambda x: x.set_(),
        lambda x: x.untyped_storage().resize_(0),
    ],
)
def test_a_download_has_the_value_from_when_it_was_queued(change, size):
    source = torch.full((size,), 7.0, device="mps")
    target = source.to("cpu", non_blocking=True)
    change(source)
    del source
    torch.zeros(size, device="mps")
    torch.mps.synchronize()
    assert target.eq(7).all()


@each_size
def test_a_new_target_never_holds_the_answer_by_chance(size):
    source = torch.full((size,), 7.0, device="mps")
    for _ in range(5):
        source.cpu()
        assert source.to("cpu", non_blocking=True).eq(0).all()


def test_downloads_convert_broadcast_and_keep_their_order():
    target = torch.zeros(2, 3, dtype=torch.int32)
    target.copy_(torch.arange(3.0, device="mps"), non_blocking=True)
    target[:, 1].copy_(torch.full((2,), 9.0, device="mps"), non_blocking=True)
    with pytest.raises(RuntimeError, match="must match"):
        target.copy_(torch.ones(5, device="mps"), non_blocking=True)
    torch.mps.synchronize()
    assert target.tolist() == [[0, 9, 2]] * 2


def test_a_download_reaches_numpys_memory_after_its_tensor_is_gone():
    arrays = [np.zeros(2, np.float32) for _ in range(20)]
    for array in arrays:
        torch.from_numpy(array).copy_(torch.ones(2, device="mps"), non_blocking=True)
    torch.mps.synchronize()
    assert np.sum(arrays) == 40


def test_an_event_delivers_only_what_came_before_it():
    source = torch.ones(2, device="mps")
    early = source.to("cpu", non_blocking=True)
    event = recorded(torch.mps.Event())
    late = source.to("cpu", non_blocking=True)
    event.wait()
    assert early.tolist() == [0, 0]
    event.synchronize()
    assert (early.tolist(), late.tolist(), event.query()) == ([1, 1], [0, 0], True)


def test_events_measure_time_only_when_asked_to():
    start = recorded(torch.mps.Event(enable_timing=True))
    time.sleep(0.002)
    assert start.elapsed_time(recorded(torch.mps.Event(enable_timing=True))) >= 2
    with pytest.raises(RuntimeError, match="enable_timing=True"):
        start.elapsed_time(recorded(torch.mps.Event()))


def test_only_explicit_synchronizations_are_counted():
    count = _native.load("emulator").synchronize_count
    before = count()
    torch.ones(1, device="mps").item()
    torch.mps.synchronize()
    torch.accelerator.synchronize()
    assert count() == before + 2


def test_a_round_trip_in_the_stream_needs_no_synchronization():
    on_cpu = torch.full((3,), 7.0, device="mps").to("cpu", non_blocking=True)
    back = on_cpu.to("mps", non_blocking=True)
    on_cpu.copy_(back + 1, non_blocking=True)
    assert (back.tolist(), on_cpu.tolist()) == ([7] * 3, [8] * 3)


@pytest.mark.parametrize(
    "change", [lambda array: torch.from_numpy(array).add_(1), lambda array: array.fill(5)]
)
def test_changing_the_source_of_an_upload_warns_at_the_upload(change):
    array = np.ones(4, np.float32)
    on_device, line = torch.from_numpy(array).to("mps", non_blocking=True), sys._getframe().f_lineno
    change(array)
    with pytest.warns(UploadRaceWarning, match=f"test_hazards.py:{line} was changed") as caught:
        torch.mps.synchronize()
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line)]
    assert on_device.tolist() == [1] * 4


@pytest.mark.parametrize("synchronize", [torch.mps.synchronize, SYNCHRONIZATIONS["item"]])
def test_a_hazard_raised_as_an_error_loses_no_download(synchronize):
    source = torch.ones(4)
    result = source.to("mps", non_blocking=True).to("cpu", non_blocking=True)
    source.zero_()
    with pytest.raises(UploadRaceWarning):
        synchronize()
    assert result.tolist() == [1] * 4
    synchronize()


def test_ordinary_uploads_do_not_warn():
    buffer = torch.ones(2, 4)
    uploads = [buffer.to("mps")]
    buffer.add_(1)
    uploads.append(buffer[0].to("mps", non_blocking=True))
    buffer[1].add_(1)  # another part of the storage
    uploads.append(torch.ones(4).to("mps", non_blocking=True))  # released, not changed
    uploads.append(buffer[1].to("mps", torch.float16, non_blocking=True))  # converted into a private buffer
    buffer[1].add_(1)
    torch.mps.synchronize()
    buffer.zero_()
    assert [upload.sum().item() for upload in uploads] == [8, 8, 4, 12]


def in_threads(*jobs):
    threads = [threading.Thread(target=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def test_two_threads_at_once_warn_and_still_get_right_answers():
    wrong = []

    def work():
        x, deadline = torch.ones(300, 300, device="mps"), time.monotonic() + 60
        rounds = 0
        while (rounds := rounds + 1) < 50 or (not caught and time.monotonic() < deadline):
            product = (x @ x).to("cpu", non_blocking=True)
            torch.mps.synchronize()
            wrong.append(product.ne(300).any().item())

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        in_threads(work, work, work)
    assert {(warning.category, warning.filename) for warning in caught} == {(ConcurrentUseWarning, __file__)}
    assert len(wrong) >= 147 and not any(wrong)


def test_threads_that_take_turns_and_autograds_own_thread_do_not_warn():
    lock, totals = threading.Lock(), []

    def work():
        for _ in range(10):
            with lock:
                weight = torch.ones(100, 100, device="mps", requires_grad=True)
                sum((weight @ weight).cpu().sum() for _ in range(5)).backward()
                totals.append(weight.grad[0, 0].item())

    in_threads(work, work)
    assert totals == [1000] * 20


def test_torchs_own_streams_work_on_every_release_and_switch_where_a_mac_does():
    default, side = torch.accelerator.current_stream(), torch.Stream("mps")
    x = torch.ones(2, device="mps")
    side.wait_stream(default)
    with side:
        assert (torch.accelerator.current_stream() != default) == hasattr(torch.mps, "Stream")
        y = x * 2
    default.wait_stream(side)
    assert torch.accelerator.current_stream() == default and y.tolist() == [2, 2]
