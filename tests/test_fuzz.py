"""A short run of the fuzzer."""

import pytest
from fuzz import try_seed


@pytest.mark.parametrize("seed", [*range(24), 999])  # the last has one infinite row of a batch norm
def test_seed(seed):
    try_seed(seed)
