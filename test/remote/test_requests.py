import random

import pytest
from fuzz import fuzz_requests
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_ext.formats.xspace import wire
from torch_ext.remote import protocol
from torch_ext.remote.protocol import CallError, Request

NOW = 1_700_000_000 * 10**9
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
requests = st.builds(
    Request,
    st.integers(1, protocol.MAX_DURATION_MS),
    st.integers(1, NOW + protocol.MAX_DELAY_MS * 10**6),
    st.integers(1, 3),
    st.integers(0, 1),
    st.binary(),
)


@seeded
@given(requests, st.integers(10, 2**29 - 1), st.binary())
def test_a_request_reads_back_whatever_else_it_holds(request, field, extra):
    unused = wire.message(field, extra) + wire.message(5, extra) + wire.integer(2, field)
    assert protocol.read_request(unused + protocol.write_request(request), NOW) == request


@seeded
@given(st.binary(max_size=300))
def test_any_bytes_give_a_request_within_the_limits_or_a_refusal(data):
    fuzz_requests.check(data)


def test_damaged_conversations():
    chance = random.Random(0)
    for seed in fuzz_requests.seeds():
        fuzz_requests.check(seed)
        for _ in range(250):
            data = bytearray(seed)
            for _ in range(chance.randint(1, 3)):
                at = chance.randrange(len(data) or 1)
                data[at : at + chance.choice((0, 1, 1, 1, 9))] = chance.randbytes(chance.choice((0, 1, 1, 1)))
            fuzz_requests.check(bytes(data))


def test_a_bare_request_gets_the_usual_levels_and_starts_now():
    assert protocol.read_request(wire.integer(1, 250), NOW) == Request(250, NOW, 2, 1)


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (Request(0, NOW, 2, 1), "duration must be 1 to 600,000 ms"),
        (Request(2**64 - 1, NOW, 2, 1), "duration must be"),
        (Request(1, NOW + 3600 * 10**9, 2, 1), "3,600,000 ms away by this host's clock"),
    ],
)
def test_limits(request_, cause):
    with pytest.raises(CallError, match=cause):
        protocol.read_request(protocol.write_request(request_), NOW)
