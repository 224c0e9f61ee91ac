"""The mean and the deviation of each feature of an input, such as the columns of a table or the bands of a spectrogram.

Up to its first activation most models are affine in their input, and training leaves the values there about centered,
with a deviation near 1. So the model is run to find that map, and the features follow from it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from graphopt.mnn.interface import Port
from graphopt.mnn.values import Array
from graphopt.runtime.process import Arrays, Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.synthetic.layers import layers_of

_MOST_FEATURES, _MOST_VALUES = 1024, 8192  # each feature takes two runs
_HUGE = 1e12  # a step beside which a bias is nothing
_LARGEST_DEVIATION = 1e6
_LAYER_DEVIATION = 0.8
_LEAST_RIDGE, _LEARNED_BIAS = 1e-5, 0.5  # a bias of that size may have nothing to do with the input's mean
_BIASES = {"Add", "BatchNormalization", "Scale"}
# On inputs of deviation 1, real first layers have from 0.2 to 11. So a range within these may be that of unit noise.
_LEAST_ORDINARY, _MOST_ORDINARY, _ORDINARY_MEAN = _LAYER_DEVIATION / 11, _LAYER_DEVIATION / 0.2, 2
_SPREADS = 1, 1.3, 0.75  # for each kind


class FeatureRange(NamedTuple):
    """The arrays broadcast to the input's shape."""

    mean: Array
    deviation: Array
    doubt: Array  # a change of the mean that the first layer would not show

    @property
    def is_ordinary(self) -> bool:
        return bool(
            _LEAST_ORDINARY < self.deviation.min() <= self.deviation.max() < _MOST_ORDINARY
            and np.abs(self.mean).max() < _ORDINARY_MEAN
        )

    @property
    def is_faint(self) -> bool:
        """Large first weights suggest such inputs, but may just as well make ordinary ones large. So both are drawn."""
        return bool(self.deviation.max() < _LEAST_ORDINARY and (np.abs(self.mean) < _LEAST_ORDINARY).all())

    def apply(self, values: Array, random: Generator, kind: int) -> Array:
        """From values with a deviation of 1. The kinds that measure lie a little apart, as real inputs will."""
        offset = random.normal(0, 0.3, self.mean.shape) * self.deviation + self.doubt * random.choice([-1, 1])
        return np.asarray(self.mean + _SPREADS[kind] * self.deviation * values + (offset if kind else 0))


def feature_range(model: Runnable, runtime: Runtime, port: Port, sample: Arrays) -> FeatureRange | None:
    """None if the model does not show it. The input must reach a layer."""
    layer = layers_of(model, port.name)[0]
    entry, dims = model.operands[layer][0], port.dims or ()
    for name, operands in model.operands.items():
        if model.op_types[name] in _BIASES and layer in operands:
            layer = name
    watched = [layer] if entry == port.name else [layer, entry]
    runtime.load(model.giving(watched))
    found = []
    for axis in sorted({len(dims) - 1, min(1, len(dims) - 1)}, reverse=True) if dims else ():
        if 0 < dims[axis] <= _MOST_FEATURES:
            shape = (dims[axis], *[1] * (len(dims) - 1 - axis))

            def run(features: Array, shape: tuple[int, ...] = shape) -> list[Array]:
                values = np.broadcast_to(features.reshape(shape), sample[port.name].shape).astype(np.float32, order="C")
                outputs = runtime.run(sample | {port.name: values})
                return [_some(outputs[name]) for name in watched]

            if fit := _fit(run, dims[axis]):
                found.append((fit[0], FeatureRange(*(array.reshape(shape) for array in fit[1]))))
    return min(found, key=lambda each: each[0])[1] if found else None


def _some(values: Array) -> Array:
    """The same ones each time. A prime step falls on all channels and places."""
    flat = values.ravel()
    return (flat if flat.size <= _MOST_VALUES else flat[np.arange(_MOST_VALUES) * 1_000_003 % flat.size]).astype(float)


def _fit(run: Callable[[Array], list[Array]], count: int) -> tuple[float, FeatureRange] | None:
    """With how far from centered it leaves the values. `run` gives the layer's output, and perhaps then its input."""
    at_zero = run(np.zeros(count))
    columns = []
    for step in np.eye(count) * _HUGE:
        up, down = run(step), run(-step)
        if [each.shape for each in (*up, *down)] != [each.shape for each in at_zero] * 2:
            return None
        # A ReLU that is fused into the layer hides one side.
        columns.append([np.where(a > 0, a, -b) / _HUGE for a, b in zip(up, down, strict=True)])
    slopes, *entry_slopes = (np.stack(each, 1) for each in zip(*columns, strict=True))
    if not slopes.any() or not all(np.isfinite(each).all() for each in (slopes, *entry_slopes, *at_zero)):
        return None
    gains = np.sqrt(count * np.mean(slopes**2, 0))
    is_read = gains > _LAYER_DEVIATION / _LARGEST_DEVIATION
    if not is_read.any():
        return None
    deviation = np.where(is_read, _LAYER_DEVIATION / np.where(is_read, gains, 1), 1)
    bias = _bias(lambda x: run(x)[0], slopes, deviation)
    if bias is None:
        return None
    ridge = max(_LEAST_RIDGE, _LEARNED_BIAS**2 / (np.mean(bias**2) + _LEAST_RIDGE))
    if entry_slopes and at_zero[1].any():  # it subtracts the mean itself, which tells that exactly
        slopes, bias, ridge = entry_slopes[0], at_zero[1], _LEAST_RIDGE
    scaled = slopes * deviation
    gram = scaled.T @ scaled
    inverse = np.linalg.inv(gram + ridge * (np.trace(gram) / count or 1) * np.eye(count))
    mean = -inverse @ (scaled.T @ bias)
    guess = np.random.default_rng(0).standard_normal(count) * np.sqrt(np.mean(mean**2))
    doubt = guess - inverse @ (gram @ guess)
    residual = float(np.sqrt(np.mean((scaled @ mean + bias) ** 2)))
    # Rounded, so that the last bits of a matrix product, which differ between machines, do not change the samples.
    return residual, FeatureRange(mean.round(2) * deviation, deviation, doubt.round(2) * deviation)


def _bias(run: Callable[[Array], Array], slopes: Array, deviation: Array) -> Array | None:
    """Each from the smallest input at which no ReLU hides it. None if the values are not affine in the input."""
    random, bias = np.random.default_rng(0), np.full(len(slopes), np.nan)
    for size in 10.0 ** np.arange(6):
        features = random.standard_normal(len(deviation)) * deviation * size
        for sign in (1, -1):
            values = run(sign * features)
            if values.shape != bias.shape:
                return None
            shown = np.where(values != 0, values - slopes @ (sign * features), np.nan)
            if not np.isfinite(values).all() or (np.abs(shown - bias) > 0.01 * (size + np.abs(bias))).any():
                return None
            bias = np.where(np.isnan(bias), shown, bias)
    return np.where(np.isnan(bias), 0, bias)
