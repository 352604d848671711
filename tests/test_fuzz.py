"""A short run of the fuzzer."""

import pytest
from fuzz import try_seed


@pytest.mark.parametrize("seed", range(24))
def test_seed(seed):
    try_seed(seed)
