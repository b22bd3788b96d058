import random
import sys
import threading
import warnings

import pytest
import torch
from support import trainer

import torch_ext
from torch_ext._torch import releases
from torch_ext.mps import HazardWarning

pytestmark = [
    pytest.mark.emulator,
    pytest.mark.filterwarnings("error"),
    pytest.mark.skipif(not releases.has_streams(), reason="this torch has no mps streams"),
]


@pytest.fixture
def side():
    torch.mps.synchronize()
    yield torch.mps.Stream()
    assert torch.mps.current_stream() == torch.mps.default_stream()


def written_on(stream, size=4):
    with torch.mps.stream(stream):
        return torch.full((size,), 7.0, device="mps")


def test_streams_come_from_a_pool_and_each_thread_has_its_current_one(side):
    assert {torch.mps.Stream().stream_id for _ in range(40)} == set(range(1, 33))
    assert isinstance(side, torch.Stream) and side.device == torch.device("mps", 0)
    seen = []
    with torch.mps.stream(side):
        assert torch.mps.current_stream() == torch.accelerator.current_stream() == side
        thread = threading.Thread(target=lambda: seen.append(torch.mps.current_stream().stream_id))
        thread.start()
        thread.join()
    assert seen == [0]
    with torch.Stream("mps") as generic:
        assert torch.mps.current_stream().stream_id == generic.stream_id != 0
    with pytest.raises(RuntimeError, match="stream id: 33"):
        torch.mps.Stream(stream_id=33)


READS = {
    "op": lambda x: x * 2,
    "view": lambda x: x[1:3].sum(),
    "in place": lambda x: x.add_(1),
    "list": lambda x: torch.cat([x, x]),
    "item": lambda x: x[0].item(),
    "download": lambda x: x.cpu(),
    "queued download": lambda x: x.to("cpu", non_blocking=True),
    "copy": lambda x: x.clone(),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_using_what_another_stream_wrote_warns_in_both_directions(read, side):
    with pytest.warns(HazardWarning, match=f"the default stream uses a tensor that stream {side.stream_id} "):
        read(written_on(side))
    x = written_on(None)
    with torch.mps.stream(side), pytest.warns(HazardWarning, match="that the default stream wrote"):
        read(x)


def test_the_warning_points_at_the_read_and_the_value_is_still_right(side):
    x = written_on(side)
    with pytest.warns(HazardWarning, match="aten::neg") as caught:
        y, line = x.neg(), sys._getframe().f_lineno
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line)]
    assert y.tolist() == [-7] * 4


def by_a_third_stream(side):
    third = torch.mps.Stream()
    third.wait_stream(side)
    torch.mps.current_stream().wait_stream(third)


def by_reading_back(side):
    with torch.mps.stream(side):
        torch.ones(1, device="mps").item()


def by_mps_event(side):
    event = torch.mps.Event()
    with torch.mps.stream(side):
        if releases.installed() < (2, 16):
            with pytest.raises(NotImplementedError, match="Non-default streams"):
                event.record()
            event = torch.Event("mps")
        event.record()
    event.wait()


WAITS = {
    "wait_stream": lambda side: torch.mps.current_stream().wait_stream(side),
    "wait_event": lambda side: torch.mps.current_stream().wait_event(side.record_event()),
    "mps event": by_mps_event,
    "event on the host": lambda side: side.record_event().synchronize(),
    "stream": lambda side: side.synchronize(),
    "device": lambda side: torch.mps.synchronize(),
    "accelerator": lambda side: torch.accelerator.synchronize(),
    "third stream": by_a_third_stream,
    "read back": by_reading_back,
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_orders_what_came_before_it_and_nothing_later(wait, side):
    early = written_on(side)
    wait(side)
    late = written_on(side)
    assert early.sum().item() == 28
    with pytest.warns(HazardWarning):
        late.sum()


def test_what_is_no_race_stays_quiet(side):
    uploaded, blank = torch.ones(4).to("mps"), torch.empty(4, 4, device="mps")
    shared = torch.zeros(2, 4, 4, device="mps")
    torch.mps.synchronize()
    with torch.mps.stream(side):
        blank.copy_(uploaded)
        shared[0, :2].fill_(1), shared[1, :, 0].fill_(1)
    uploaded.sum()  # both streams only read it
    shared[0, 2:].fill_(2), shared[1, :, 1].fill_(2)  # other rows, and another column
    written_on(side)  # freed, so that its memory is used again
    assert torch.empty(4, device="mps").fill_(1).sum().item() == 4


def test_a_download_arrives_with_its_own_stream(side):
    with torch.mps.stream(side):
        theirs = written_on(side).to("cpu", non_blocking=True)
    ours = written_on(None).to("cpu", non_blocking=True)
    torch.mps.default_stream().synchronize()
    assert (ours.tolist(), theirs.tolist()) == ([7] * 4, [0] * 4)
    torch.mps.default_stream().wait_stream(side)
    assert theirs.tolist() == [0] * 4
    torch.mps.default_stream().synchronize()
    assert theirs.tolist() == [7] * 4


def test_polling_a_stream_delivers_its_copies_where_a_mac_can_poll(side):
    with torch.mps.stream(side):
        copy = written_on(side).to("cpu", non_blocking=True)
    if releases.installed() < (2, 16):
        with pytest.raises(RuntimeError, match="querying streams"):
            side.query()
    else:
        assert [side.query(), side.query(), copy.tolist()] == [False, True, [7] * 4]


def test_a_kernels_error_waits_for_its_own_stream(side):
    with torch.mps.stream(side):
        written_on(side)[torch.tensor([9], device="mps")]
    torch.mps.default_stream().synchronize()
    with pytest.raises(torch.AcceleratorError, match="index 9 is out of bounds"):
        side.synchronize()


def test_training_on_a_side_stream_is_quiet_and_gives_the_same_weights(side):
    weights = []
    for stream in (None, side):
        step, model = trainer("mps")
        side.wait_stream(torch.mps.current_stream())
        with torch.mps.stream(stream):
            step(), step()
        torch.mps.current_stream().wait_stream(side)
        weights.append(model.stem.weight.tolist())
    assert weights[0] == weights[1]


@pytest.mark.parametrize("seed", range(5))
def test_hazards_agree_with_a_plain_model_of_what_comes_before_what(seed, side):
    chance = random.Random(seed)
    streams = [torch.mps.default_stream(), side, torch.mps.Stream()]
    tensors, known = [], [set() for _ in streams]  # for each stream, the tensors that are sure to be written
    for _ in range(300):
        one, other = chance.sample(range(3), 2)
        action = chance.choices(["write", "read", "wait", "synchronize"], [4, 6, 2, 0.5])[0]
        if action == "write" or not tensors:
            known[one].add(len(tensors))
            tensors.append(written_on(streams[one]))
        elif action == "wait":
            streams[one].wait_stream(streams[other])
            known[one] |= known[other]
        elif action == "synchronize":
            streams[one].synchronize()
            known = [sure | known[one] for sure in known]
        else:
            chosen = chance.randrange(max(0, len(tensors) - 5), len(tensors))
            with torch.mps.stream(streams[one]), warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                tensors[chosen].neg()
            assert len(caught) == (chosen not in known[one])


def test_the_mirror_gives_stock_streams_and_can_be_subclassed():
    class Named(torch_ext.mps.Stream):
        def __init__(self):
            self.name = "loader"

    mps = torch_ext.mps
    for stream in (mps.Stream(), Named()):
        assert isinstance(stream, torch.mps.Stream) and isinstance(stream, mps.Stream)
        with mps.stream(stream):
            assert mps.current_stream() == stream != mps.default_stream()
        mps.set_stream(stream)
        assert torch.mps.current_stream() == stream
        mps.set_stream(mps.default_stream())
    assert stream.name == "loader" and isinstance(stream, Named) and not isinstance(mps.Stream(), Named)


def test_names_imported_before_the_device_started_work(run_python):
    run_python("""
        from torch.mps import Event, Stream, current_stream, stream
        from torch_ext.mps import Stream as Mirrored, emulate
        emulate()
        for side in (Stream(), Mirrored()):
            with stream(side):
                assert current_stream().stream_id == side.stream_id > 0
        Event().record()
    """)
