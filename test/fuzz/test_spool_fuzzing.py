import pytest
from fuzz import fuzz_spool
from hypothesis import given, settings
from hypothesis import strategies as st


@pytest.mark.filterwarnings("ignore:The post_process callback")
@settings(max_examples=150)
@given(st.binary(min_size=3, max_size=31))
def test_a_damaged_spool_opens_or_gets_an_error_that_names_it(data):
    fuzz_spool.check(data)
