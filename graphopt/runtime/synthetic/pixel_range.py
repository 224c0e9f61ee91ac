"""The ranges of pixels that a model may have been trained on. Its first layers show their size, but seldom more."""

from collections.abc import Sequence

import numpy as np

from graphopt.runtime.preprocessing import Preprocessing
from graphopt.runtime.process import Arrays, Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.synthetic.layers import layers_of

CENTERED = Preprocessing((127.5,), (127.5,))
# The usual ranges of each size. The first has no negative values. Samples take them in turn, since calibrating in
# only one of them can multiply the error in the other. ImageNet's, from -2 to 2.6, is left out: it gains nothing over
# -1 to 1, and makes the activations of some other models explode.
SMALL = Preprocessing((0,), (255,)), CENTERED
LARGE = Preprocessing((0,), (1,)), Preprocessing((114.5,), (1,))

# Training leaves the first layer's deviation between 0.04 and 11. With pixels 127 times too small it is below this.
_LEAST_DEVIATION = 0.1
# On two pictures, the early layers differ by 0.8 to 1.4 of their size. With pixels that small, by less than 0.4.
_LEAST_DIFFERENCE = 0.5
_LEAST_SHIFT = 0.5  # in deviations


def pixel_ranges(model: Runnable, runtime: Runtime, name: str, centered: Sequence[Arrays]) -> Sequence[Preprocessing]:
    """A model wants large pixels if it hardly sees the two pictures, which are from -1 to 1."""
    layers = layers_of(model, name)
    if not layers:
        return SMALL
    first, early = layers[0], (layers[len(layers) // 8], layers[len(layers) // 4])
    entry = model.operands[first][0]
    runtime.load(model.giving([each for each in dict.fromkeys([entry, first, *early]) if each != name]))
    one, other = map(runtime.run, centered)
    if any(one[layer].shape != other[layer].shape or not one[layer].size for layer in one):  # they follow a selection
        return SMALL
    # A difference has none of what a bias, a built-in mean or the padding adds.
    deviation, norm = np.sqrt(np.mean((one[first] - other[first]) ** 2) / 2), np.linalg.norm
    is_blind = all(norm(one[layer] - other[layer]) < _LEAST_DIFFERENCE * norm(one[layer]) for layer in early)
    # Without biases, a model's layers differ just as much on faint pictures. Then it takes a far smaller deviation.
    ranges = LARGE if 0 < deviation < _LEAST_DEVIATION / (1 if is_blind else 8) else SMALL
    # A model that subtracts a mean itself takes pixels as they are.
    given, entered = centered[0][name], one.get(entry, centered[0][name])
    subtracts = entered.mean() < (given.mean() / (given.std() or 1) - _LEAST_SHIFT) * entered.std()
    return ranges[:1] if subtracts else ranges
