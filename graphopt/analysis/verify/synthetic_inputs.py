"""Inputs for a comparison that was given none. A model may not take the first guess, so there are others to try."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphopt.analysis.verify.measure import Measurement
from graphopt.analysis.verify.pair import Pair
from graphopt.errors import OptionError, RunError, TimeLimitError, option
from graphopt.mnn.interface import Port
from graphopt.options import Shapes
from graphopt.runtime.input_arrays import seeded_sample
from graphopt.runtime.process import Arrays, Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.samples import SampleSet
from graphopt.text import some_names

_NOISE = "seeded noise"
# The first guess; frames of sound; sides of images; short sequences; a second of sound.
_LENGTHS = (64, 256, 512, 224, 32, 16, 8, 1, 1024, 16000)
_MOST_SHAPES, _MOST_ELEMENTS = 100, 1 << 22
# A float input this small is more likely settings, such as a speed or an amount of noise, than data.
_MOST_SETTINGS = 4


class _Synthetic(NamedTuple):
    sample: Arrays
    values: str  # what they are, in words


def measure_on_synthetic_inputs(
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
    found = _search(pair.reference.giving(pair.outputs), pair.reference_runtime, given)
    if found and not all(np.array_equal(first[name], found.sample[name]) for name in first):
        other = SampleSet(found.sample, pair.reference.inputs)
        try:
            return measure(other), found.values
        except RunError as error:
            raise _with_advice(error, pair, other, given) from None
    if isinstance(outcome, RunError):
        raise _with_advice(outcome, pair, guess, given)
    return outcome, _NOISE


def _with_advice(error: RunError, pair: Pair, samples: SampleSet, given: Shapes) -> RunError:
    if not pair.has_run:
        return error
    (sample,) = samples
    guessed = [port.name for port in pair.reference.inputs if port.is_open and port.name not in given]
    message, advice = f"{error}; the inputs were made up", option("Verify.inputs")
    if guessed:
        shapes = ", ".join(f"'{name}' {list(sample[name].shape)}" for name in guessed)
        message, advice = f"{message}, and the shape of {shapes} was a guess", f"{option('input_shapes')} or {advice}"
    return type(error)(f"{message}: pass {advice}")


def _search(model: Runnable, runtime: Runtime, given: Shapes) -> _Synthetic | None:
    """The first sample on which `model` runs, and gives finite outputs, the same each time.

    Only the reference may choose. A sample that suited the other model could hide its fault.
    """
    is_loaded = False

    def run(sample: Arrays) -> Arrays | None:
        nonlocal is_loaded
        if not is_loaded:
            runtime.load(model)
            is_loaded = True
        try:
            return runtime.run(sample)
        except TimeLimitError:
            raise
        except RunError:
            is_loaded = model.is_onnx and runtime.is_alive  # MNN is not to be trusted after a failure
            return None

    def suits(sample: Arrays) -> bool:
        first = run(sample)
        if first is None or not all(np.isfinite(array).all() for array in first.values()):
            return False
        second = run(sample)
        return second is not None and all(np.array_equal(first[name], second[name]) for name in first)

    refused: list[Arrays] = []
    for shapes in itertools.islice(_shapes(model.inputs, given), _MOST_SHAPES):
        try:
            noise = seeded_sample(model.inputs, shapes)
        except OptionError:  # too large
            continue
        if run(noise) is not None:
            return next((each for each in _values(noise, model.inputs) if suits(each.sample)), None)
        refused = refused or [noise]
    # No size will do, so it may be the values that it refuses.
    return next((each for noise in refused for each in _values(noise, model.inputs) if suits(each.sample)), None)


def _shapes(ports: Sequence[Port], given: Shapes) -> Iterator[Shapes]:
    """From the likeliest. Sizes that are declared or given stay as they are."""
    unknown = [port for port in ports if port.is_open and port.name not in given]

    def filled(port: Port, length: int, first: int = 1, second: int | None = None) -> tuple[int, ...]:
        guesses = itertools.chain([first, second or length], itertools.repeat(length))
        return tuple(size if size > 0 else guess for size, guess in zip(port.dims or (), guesses, strict=False))

    def arrangements(length: int) -> Iterator[list[tuple[int, ...]]]:
        yield [filled(port, length) for port in unknown]
        for one in unknown:  # a signal, beside a state whose batch is not its first axis
            yield [filled(port, length if port is one else 1) for port in unknown]
        for one in unknown:  # a mask, as long as the cache and the new tokens together
            yield [filled(port, 2 * length if port is one else length) for port in unknown]
        for second in (3, 1):  # channels, or a batch
            yield [filled(port, length, second=second if len(port.dims or ()) > 2 else None) for port in unknown]
        yield [filled(port, length, first=length) for port in unknown]  # no batch

    seen: set[tuple[tuple[int, ...], ...]] = set()
    for length in _LENGTHS:
        for sizes in map(tuple, arrangements(length)):
            if sizes not in seen and (not seen or sum(map(math.prod, sizes)) <= _MOST_ELEMENTS):
                seen.add(sizes)
                yield {**given, **{port.name: size for port, size in zip(unknown, sizes, strict=True)}}


def _values(noise: Arrays, ports: Sequence[Port]) -> Iterator[_Synthetic]:
    """From those that tell the most about a model."""
    floats = [port.name for port in ports if port.dtype == "float32"]
    settings = [name for name in floats if noise[name].size <= _MOST_SETTINGS]
    ones = [port.name for port in ports if port.dtype == "int32" and not port.table_rows]

    def changed(names: Sequence[str], change: Callable[[NDArray[Any]], Any]) -> Arrays:
        return noise | {name: np.asarray(change(noise[name]), noise[name].dtype) for name in names}

    def fraction(x: NDArray[Any]) -> Any:
        return 0.5 + 0.45 * np.tanh(x)

    yield _Synthetic(noise, _NOISE)
    if floats:
        yield _Synthetic(changed(floats, fraction), "noise from 0 to 1")
        yield _Synthetic(changed(floats, lambda x: 1 + fraction(x)), "noise from 1 to 2")
        yield _Synthetic(changed(floats, lambda x: fraction(x) / 100), "noise from 0 to 0.01")
    if ones:
        yield _Synthetic(changed(ones, np.zeros_like), f"{_NOISE}, and zeros for integers")
    if settings:  # a voice repeats itself only at a noise of 0, but needs a speed of 1
        zeros, names = changed(settings, np.zeros_like), some_names(settings)
        for name in settings:
            for row in np.eye(noise[name].size, dtype=np.float32):
                yield _Synthetic(
                    zeros | {name: row.reshape(noise[name].shape)}, f"{_NOISE}, and zeros and a 1 for {names}"
                )
        yield _Synthetic(zeros, f"{_NOISE}, and zeros for {names}")
