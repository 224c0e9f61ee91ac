import numpy as np
import pytest

from graphopt.storage.payload import Payload
from graphopt.storage.scaled import scaled


@pytest.mark.parametrize("shape", [(5, 3, 9), (70, 512, 9), (2, 300_000, 1)])
def test_any_part_reads_as_the_product_rounded_once(shape):
    random = np.random.default_rng(0)
    weights = random.standard_normal(shape, np.float32)
    by_output, by_input = random.random((shape[0], 1)), random.random(shape[:2])
    payload = scaled(scaled(Payload.of(weights, np.float32), by_output), by_input)
    expected = (weights * (by_input * by_output).astype(np.float32)[:, :, None]).tobytes()
    assert payload.read() == expected
    for start, stop in np.sort(random.integers(0, len(expected) + 1, (8, 2))).tolist():
        assert payload.slice(start, stop - start).read() == expected[start:stop]
