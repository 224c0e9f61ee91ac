import numpy as np
import pytest

from graphopt.storage.overwrite import whole_file
from graphopt.storage.transposed import transposed


@pytest.mark.parametrize("nbytes", [0, 1, 4, 7, 64, 65, 200])
def test_any_slice_has_the_bytes_of_the_transpose(nbytes, tmp_path):
    matrix = np.random.default_rng(0).random((5, 13), np.float32)
    matrix.tofile(tmp_path / "matrix")
    payload, expected = transposed(whole_file(tmp_path / "matrix"), *matrix.shape), matrix.T.tobytes()
    for start in range(len(expected) - nbytes + 1):
        assert payload.slice(start, nbytes).read() == expected[start : start + nbytes]
