"""What a quantized source's own runtime loses by rounding. A conversion of it may lose about as much."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from graphopt.analysis.verify.pair import Pair
from graphopt.analysis.verify.report import OutputComparison
from graphopt.analysis.verify.tails import SharedTails
from graphopt.errors import RunError, option
from graphopt.mnn.values import Array
from graphopt.runtime.input_arrays import seeded_sample
from graphopt.runtime.options import Verify
from graphopt.runtime.process import Arrays
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.samples import SampleSet
from graphopt.runtime.synthetic.pictures import picture
from graphopt.runtime.target import Target
from graphopt.text import some_names

# Two runtimes that round alike still err differently by chance, above all on a few outputs.
LIKE_ROUNDING = 2
MOST_ROUNDING = 0.4
_SAMPLES = 12  # on one alone, chance decides
_WEAK_TOLERANCE = 0.2


class Rounding(NamedTuple):
    """How far a quantized source is from its weights on unrounded activations."""

    error: float
    is_before_tails: bool
    zeroed: list[str]  # the outputs that it rounds to nothing but zeros, which `error` leaves out

    def in_words(self, runtime: str) -> str:
        words = f"{runtime} errs by {self.error:.3g}"
        if LIKE_ROUNDING * self.error > _WEAK_TOLERANCE:
            words += f", so this check is weak and finds only gross faults; real {option('Verify.inputs')} may help"
        if self.zeroed:
            words += f"; not judged, since {runtime} rounds them to all zeros: {some_names(self.zeroed, 8)}"
        return words


def samples_in_range(model: Runnable, options: Verify) -> list[Arrays] | None:
    """Values that fill each quantized input's range. None if the user chooses the samples, or if a size is a guess."""
    ports, shapes = model.inputs, options.input_shapes
    is_guess = any(size <= 0 for port in ports if port.name not in shapes for size in (port.dims or ())[1:])
    if model.input_ranges is None or is_guess or options.inputs is not None or options.preprocessing or options.fit:
        return None
    random, samples = np.random.default_rng(0), [seeded_sample(ports, shapes, seed) for seed in range(_SAMPLES)]
    for number, sample in enumerate(samples):
        for name, values in sample.items():
            if values.dtype == np.uint8 or name in model.input_ranges:
                low, high = (0, 255) if values.dtype == np.uint8 else model.input_ranges[name]
                sample[name] = (low + (high - low) * _fractions(random, number, values.shape)).astype(values.dtype)
    return samples


def _fractions(random: np.random.Generator, number: int, shape: tuple[int, ...]) -> Array:
    """From 0 to 1. An image gets a picture, since noise would give a classifier the same answer each time."""
    if len(shape) == 4 and shape[3] == 3:
        return np.broadcast_to(picture(random, number % 3, number, shape[1], shape[2]) / 255, shape)
    return np.asarray(random.random(shape))


def worst_error(outputs: Sequence[OutputComparison], is_pooled: bool) -> float:
    errors = [output.relative_l2 if is_pooled else output.worst_relative_l2 for output in outputs]
    return max(math.inf if error is None else error for error in errors)


def is_zeroed(output: OutputComparison) -> bool:
    """The second model gave only zeros, and the first did not."""
    return output.relative_l2 == 1 and output.cosine is None


def tensors_before_tails(reference: Runnable, candidate: Runnable, samples: SampleSet) -> list[str]:
    """By the reference's names. None are found if there is no tail, or if its inputs cannot be matched."""
    with suppress(RunError), Pair(reference, candidate.on(Target(timeout=reference.target.timeout)), None) as pair:
        if (shared := SharedTails(pair)).tails:
            shared.match(next(iter(samples)))
            return shared.before_tails
    return []


def cannot_be_judged(quantized: Runnable, outputs: Sequence[OutputComparison], is_pooled: bool) -> RunError:
    worst = max(outputs, key=lambda output: worst_error([output], is_pooled))
    return RunError(
        f"on these inputs, {quantized.runtime}'s own rounding moves '{worst.name}' of {quantized.name} "
        f"by {worst_error(outputs, is_pooled):.3g}, so a conversion cannot be judged; "
        f"pass {option('Verify.inputs')} like those that it was calibrated on"
    )
