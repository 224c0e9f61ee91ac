"""The range of pixels that a model was trained on. Its first layers show it."""

from collections.abc import Sequence

import numpy as np

from graphopt.runtime.preprocessing import Preprocessing
from graphopt.runtime.process import Arrays, Outputs, Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.synthetic.layers import layers_of

CENTERED = Preprocessing((127.5,), (127.5,))
RAW = Preprocessing()

# Training leaves the first layer's deviation between 0.04 and 11. With pixels 127 times too small it is below this.
_LEAST_DEVIATION = 0.1
# On two pictures, the early layers differ by 0.8 to 1.4 of their size. With pixels that small, by less than 0.4.
_LEAST_DIFFERENCE = 0.5


def pixel_range(model: Runnable, runtime: Runtime, name: str, centered: Sequence[Arrays]) -> Preprocessing:
    """A model wants 0 to 255 if it hardly sees two pictures from -1 to 1."""
    layers = layers_of(model, name)
    if not layers:
        return CENTERED
    early = layers[len(layers) // 8], layers[len(layers) // 4]
    runtime.load(model.giving(list(dict.fromkeys([layers[0], *early]))))
    one, other = map(runtime.run, centered)
    is_faint = 0 < np.mean([_deviation(outputs, layers[0]) for outputs in (one, other)]) < _LEAST_DEVIATION
    norm = np.linalg.norm
    is_blind = all(norm(one[layer] - other[layer]) < _LEAST_DIFFERENCE * norm(one[layer]) for layer in early)
    # Without biases, a model's layers differ just as much on faint pictures. Then it takes a far smaller deviation.
    return RAW if is_faint and (is_blind or _deviation(one, layers[0]) < _LEAST_DEVIATION / 8) else CENTERED


def _deviation(outputs: Outputs, layer: str) -> float:
    """Within each channel, since a bias or a built-in normalization moves the channels apart."""
    values = outputs[layer]
    axis = 1 if values.ndim == 4 and outputs.layouts[layer] != "NHWC" else -1
    return float(np.sqrt(np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1).var(1).mean()))
