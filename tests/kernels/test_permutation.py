"""The permutation that implements a global shuffle."""

import numpy as np
import pytest

from recordio.kernels.permutation import permute_positions


@pytest.mark.parametrize("size", [1, 2, 3, 1023, 1024, 1025, 2047, 2048, 2049, 65535, 65537])
def test_permutation_is_bijective_and_uncorrelated(size):
    positions = np.arange(size)
    permuted = permute_positions(7, size, positions)
    assert sorted(permuted.tolist()) == positions.tolist()
    if size > 1000:
        assert abs(np.corrcoef(permuted, positions)[0, 1]) < 0.12
        assert abs(np.corrcoef(permuted[1:], permuted[:-1])[0, 1]) < 0.12
