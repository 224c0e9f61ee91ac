"""Inputs for a comparison that was given none. A model may not take the first guess, so there are others to try."""

from collections.abc import Callable
from functools import partial

import numpy as np

from graphopt.analysis.verify.measure import Measurement
from graphopt.analysis.verify.pair import Pair
from graphopt.errors import RunError, TimeLimitError, option
from graphopt.options import Shapes
from graphopt.runtime.input_arrays import seeded_sample
from graphopt.runtime.options import Verify
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.samples import SampleSet
from graphopt.runtime.synthetic import HELD_OUT, NoSamplesError, make_samples
from graphopt.runtime.synthetic.adjustments import Adjustment
from graphopt.runtime.synthetic.sizes import any_shapes
from graphopt.runtime.synthetic.trial import Trial

_NOISE = "seeded noise"


def lifelike_samples(reference: Runnable, options: Verify) -> tuple[SampleSet, str] | None:
    """Those on which `quantize` measures, and what they are. A lossy model is not meant to be right on noise."""
    if options.inputs is not None or options.fit:
        return None
    try:
        source = make_samples(reference, options.preprocessing, options.input_shapes)
    except NoSamplesError:
        return None
    return SampleSet(source.of_kind(2, HELD_OUT), reference.inputs), source.contents


def measure_with_advice(
    pair: Pair, measure: Callable[[SampleSet], Measurement], samples: SampleSet, given: Shapes
) -> Measurement:
    try:
        return measure(samples)
    except RunError as error:
        raise _with_advice(error, pair, samples, given) from None


def measure_on_noise(
    pair: Pair, measure: Callable[[SampleSet], Measurement], guess: SampleSet, given: Shapes
) -> tuple[Measurement, str]:
    """On the first guess, unless that does not suit the reference and another does. Also gives what the values were."""
    outcome: Measurement | RunError
    try:
        outcome = measure(guess)
        if outcome.is_within and all(each.finite_values == each.values for each in outcome.distances.values()):
            return outcome, _NOISE
    except RunError as error:
        if not pair.has_run or isinstance(error, TimeLimitError):
            raise _with_advice(error, pair, guess, given) from None
        outcome = error
    (first,) = guess
    # Only the reference may choose. A sample that suited the other model could hide its fault.
    ports = pair.reference.inputs
    trial = Trial(pair.reference.giving(pair.outputs), pair.reference_runtime)
    shapes, adjustment = trial.search(any_shapes(ports, given), partial(seeded_sample, ports)) or (given, Adjustment())
    found = adjustment.of(seeded_sample(ports, shapes))
    if not all(np.array_equal(first[name], found[name]) for name in first):
        measured = measure_with_advice(pair, measure, SampleSet(found, ports), given)
        return measured, ("noise" if adjustment.is_of_range else _NOISE) + adjustment.words
    if isinstance(outcome, RunError):
        raise _with_advice(outcome, pair, guess, given)
    return outcome, _NOISE


def _with_advice(error: RunError, pair: Pair, samples: SampleSet, given: Shapes) -> RunError:
    if not pair.has_run:
        return error
    sample = next(iter(samples))
    guessed = [port.name for port in pair.reference.inputs if port.is_open and port.name not in given]
    message, advice = f"{error}; the inputs were made up", option("Verify.inputs")
    if guessed:
        shapes = ", ".join(f"'{name}' {list(sample[name].shape)}" for name in guessed)
        message, advice = f"{message}, and the shape of {shapes} was a guess", f"{option('input_shapes')} or {advice}"
    return type(error)(f"{message}: pass {advice}")
