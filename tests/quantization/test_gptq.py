"""Calibrated rounding, judged by decoding the bytes that it writes."""

import os
import subprocess
import sys
from pathlib import Path
from zlib import crc32

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from graphopt.mnn.encodings import BitPacked
from graphopt.mnn.tables import Convolution2D
from graphopt.mnn.values import array_values
from graphopt.quantization.algorithms import gptq, moments, threads
from graphopt.quantization.algorithms.cholesky import reverse_cholesky
from graphopt.quantization.algorithms.gptq import Compensation
from graphopt.quantization.algorithms.moments import InputStatistics, Moments, ReceptiveField
from graphopt.quantization.algorithms.nearest import encode
from graphopt.storage.spill import Spill

POINTWISE = ReceptiveField((1, 1), (1, 1), (1, 1), (0, 0, 0, 0), depthwise=False)
DEPTHWISE = ReceptiveField((3, 3), (1, 1), (1, 1), (0, 0, 0, 0), depthwise=True)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def correlated(rows, size):
    return normal(rows, 8, seed=1) @ normal(8, size, seed=2) + 0.3 * normal(rows, size, seed=3) + 2


def statistics_of(x, field=POINTWISE):
    own = Moments(field)
    for part in np.array_split(x, 5):
        own.add(part)
    return own.finish()


def rounded(weights, compensation, encodings):
    return compensation.round(array_values(weights), len(weights), encodings, Spill())


def decoded(encoded, shape):
    conv = Convolution2D()
    encoded.encoding.store(conv, encoded)
    return encoded.encoding.decode(conv).array().reshape(shape)


def assert_measured_truly_and_better(weights, statistics, held_out, encodings):
    def outputs(matrix):
        return held_out @ matrix.reshape(len(held_out), -1, weights.shape[1]).swapaxes(1, 2)

    expected = outputs(weights)
    for result in rounded(weights, Compensation(statistics, held_out=held_out), encodings):
        plain = encode(array_values(weights), len(weights), result.encoded.encoding, Spill())
        ours = outputs(decoded(result.encoded, weights.shape)) + result.bias_change.reshape(len(held_out), 1, -1)
        errors = [np.square(each - expected).mean() for each in (ours, outputs(decoded(plain, weights.shape)))]
        assert result.held_out == pytest.approx([*errors, expected.var(1).mean()], rel=0.01)
        assert result.held_out.calibrated < 0.3 * result.held_out.nearest


@pytest.mark.parametrize("longest_segment", [288, 100])
def test_mixed_bits_and_blocks_in_several_batches(longest_segment, monkeypatch):
    monkeypatch.setattr(moments, "_LONGEST_SEGMENT", longest_segment)
    monkeypatch.setattr(gptq, "_ROWS_AT_ONCE", 100)
    monkeypatch.setattr(gptq, "CHUNK_VALUES", 4000)
    x = correlated(1500, 288)
    statistics = statistics_of(x[200:])
    assert len(statistics.covariance) == {288: 1, 100: 3}[longest_segment]
    encodings = [BitPacked(4, 72, False, True, True), BitPacked(8, 288), BitPacked(3, 48, True), BitPacked(5, 288)]
    assert_measured_truly_and_better(normal(61, 288), statistics, x[None, :200], encodings)


@pytest.mark.parametrize("multiplier", [1, 2])
def test_a_depthwise_layer(multiplier):
    x = (normal(40, 30, 5, 5) + 5 * normal(40, 30, 1, 1, seed=1) + 9) * normal(30, 1, 1, seed=2)
    held_out = DEPTHWISE.rows(x[:10], np.random.default_rng(0))
    weights, encodings = normal(30 * multiplier, 9), [BitPacked(4, 9), BitPacked(8, 9)]
    assert_measured_truly_and_better(weights, statistics_of(x[10:], DEPTHWISE), held_out, encodings)


def test_the_covariance_of_inputs_far_from_zero(monkeypatch):
    monkeypatch.setattr(moments, "_TILE", 16)
    x = correlated(3000, 44) + 1000
    mean, covariance, rows = statistics_of(x)
    assert rows == 3000 and np.allclose(mean[0], x.mean(0, dtype=np.float64))
    assert np.allclose(covariance[0], np.cov(x.T, bias=True), atol=1e-3)


def test_many_samples_give_fewer_windows_each():
    own = Moments(POINTWISE, samples=20)
    for _ in range(20):
        own.add(normal(1, 2, 60, 60))
    assert 4096 < own.finish().rows < 5000


@pytest.mark.parametrize("size", [9, 700])
def test_the_factor_of_a_covariance_of_few_rows(size):
    x = correlated(size // 3, size) * np.exp(3 * normal(size))
    covariance, order = x.T @ x, np.random.default_rng(0).permutation(size)
    diagonal = np.diag(covariance) * 1.03
    (factor,) = reverse_cholesky(covariance[None], diagonal[None], order[None])
    np.fill_diagonal(covariance, diagonal)
    difference = (factor.T @ factor - covariance[order][:, order]) / np.sqrt(diagonal[order])
    assert not np.triu(factor, 1).any() and np.abs(difference / np.sqrt(diagonal[order, None])).max() < 1e-5


def checksums(workers):
    """Of all that a layer's rounding gives. The limit on BLAS must be lifted afterward."""
    threads.WORKERS, before = workers, threadpool_info()
    x = np.cumsum(normal(1100, 800), axis=1)
    (result,) = rounded(normal(350, 800), Compensation(statistics_of(x)), [BitPacked(4, 32)])
    assert threadpool_info() == before
    return [*map(crc32, (result.encoded.data.read(), result.encoded.scales.read(), result.bias_change)), result.loss]


def test_the_bytes_do_not_depend_on_the_number_of_threads():
    def with_threads(count):
        code = f"from tests.quantization.test_gptq import checksums; print(checksums({count}))"
        environment = os.environ | {"OPENBLAS_NUM_THREADS": str(count)}
        return subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[2])

    assert with_threads(1) == with_threads(4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("size_of_inputs", [0, 1e-22, 1e-12, 1, 1e16])
def test_extreme_weights_and_inputs(symmetric, size_of_inputs):
    weights = normal(8, 64) * np.float32([[0], [1e-42], [1e-37], [1e-6], [1], [1e3], [1e3], [1]])
    weights[5, :32], weights[6], weights[7] = 2e-37 * normal(32), 65504 * np.sign(weights[6]), 0.5
    compensation = Compensation(statistics_of(correlated(100, 64) * np.float32(size_of_inputs)))
    encodings = [BitPacked(bits, 32, symmetric, half, half and not symmetric) for bits in (4, 8) for half in (0, 1)]
    for result in rounded(weights, compensation, encodings):
        errors = np.abs(decoded(result.encoded, weights.shape) - weights).max(1)
        assert (errors <= 0.5 * np.abs(weights).max(1) + 1e-6).all()
        assert np.isfinite(result.bias_change).all() and np.isfinite(result.loss)


def test_statistics_that_overflow_are_refused():
    with pytest.raises(np.linalg.LinAlgError):
        Compensation(statistics_of(correlated(100, 16) * np.float32(1e20)))


def test_weights_that_are_already_quantized_stay_as_they_are():
    weights, encoding = normal(16, 64), BitPacked(4, 32)
    weights = decoded(encode(array_values(weights), 16, encoding, Spill()), weights.shape)
    (result,) = rounded(weights, Compensation(statistics_of(correlated(200, 64))), [encoding])
    assert result.encoded.error < 1e-5


def test_damping_helps_on_inputs_of_another_kind():
    x, others = correlated(500, 64), normal(1, 300, 64, seed=4) + 2
    trusting, doubting = (
        rounded(normal(32, 64), Compensation(statistics_of(x), damping, held_out=others), [BitPacked(4, 32)])[0]
        for damping in (0, 3)
    )
    assert doubting.held_out.calibrated < 0.9 * trusting.held_out.calibrated


def test_one_huge_input_does_not_hide_the_correlations_of_the_rest():
    x = correlated(700, 128) - 2
    held_out, covariance = x[None, :200], np.cov(x[200:].T).astype(np.float32)[None]

    def error():
        compensation = Compensation(InputStatistics(np.zeros((1, 128), np.float32), covariance, 500), held_out=held_out)
        return rounded(normal(64, 128), compensation, [BitPacked(8, 128)])[0].held_out.calibrated

    usual = error()
    covariance[0, 0, 0] = 1e6
    assert error() < 1.2 * usual


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 6])
def test_clipping_beats_the_whole_range(bits, symmetric):
    values, encoding = array_values(normal(50, 128)), BitPacked(bits, 64, symmetric)
    plain, clipped = (encode(values, 50, encoding, Spill(), may_clip=may_clip) for may_clip in (False, True))
    assert clipped.error < 0.98 * plain.error
