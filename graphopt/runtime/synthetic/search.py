"""Find out what a model's inputs take, by running it."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from graphopt.errors import OptionError, RunError, option
from graphopt.mnn.interface import Port
from graphopt.options import Shapes
from graphopt.runtime.input_arrays import refuse_unknown_inputs
from graphopt.runtime.preprocessing import ImageInput, Preprocessing
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.samples import image_options
from graphopt.runtime.synthetic.feature_range import feature_range
from graphopt.runtime.synthetic.layers import layers_of
from graphopt.runtime.synthetic.masks import marks_the_padding
from graphopt.runtime.synthetic.pixel_range import CENTERED, pixel_ranges
from graphopt.runtime.synthetic.roles import Role, roles_of
from graphopt.runtime.synthetic.samples import SyntheticSamples
from graphopt.runtime.synthetic.sizes import likely_shapes, shortened
from graphopt.runtime.synthetic.tokens import Vocabulary
from graphopt.runtime.synthetic.trial import Trial
from graphopt.runtime.synthetic.vocabulary import vocabulary_of
from graphopt.runtime.target import calibration_target
from graphopt.text import some_names


class NoSamplesError(RunError):
    """Nothing that we can make up suits the model."""


def make_samples(model: Runnable, preprocessing: Preprocessing, input_shapes: Shapes) -> SyntheticSamples:
    model = model.on(calibration_target()._replace(timeout=model.target.timeout))
    samples = _first_guess(model, preprocessing, input_shapes)
    with Runtime() as runtime:
        samples = _unpadded(_that_run(samples, model, runtime), model, runtime)
        scales, vocabularies = dict(samples.scales), dict(samples.vocabularies)
        for port in samples.ports:
            # These run only a part of the model, which MNN cannot do with every model. The first guess then stands.
            with suppress(RunError):
                if port.name in scales and not (preprocessing.is_scale_given or samples.adjustment.is_of_range):
                    found = pixel_ranges(model, runtime, port.name, samples.of_kind(0, 2))
                    scales[port.name] = [replace(scale, bgr=preprocessing.bgr) for scale in found]
                if port.name in vocabularies:
                    vocabularies[port.name] = vocabulary_of(model, runtime, port, samples.shortest())
        samples = replace(samples, scales=scales, vocabularies=vocabularies)
        for port in samples.ports:
            has_features = samples.roles[port.name] in (Role.FEATURES, Role.SPECTROGRAM) and port.dtype == "float32"
            if has_features and layers_of(model, port.name):
                samples = _with_range(samples, model, runtime, port)
    return samples


def _unpadded(samples: SyntheticSamples, model: Runnable, runtime: Runtime) -> SyntheticSamples:
    for name, role in samples.roles.items():
        with suppress(RunError):
            if role in (Role.MASK, Role.INTEGERS) and marks_the_padding(model, runtime, name, samples.shortest()):
                samples = replace(samples, roles={**samples.roles, name: Role.PADDING})
    return samples


def _with_range(samples: SyntheticSamples, model: Runnable, runtime: Runtime, port: Port) -> SyntheticSamples:
    with suppress(RunError):
        found = None if samples.adjustment.is_of_range else feature_range(model, runtime, port, samples.shortest())
        if found and found.is_ordinary:
            return samples
        if found:
            moved = replace(samples, ranges={**samples.ranges, port.name: found})
            if Trial(model, runtime).suits(moved.shortest()):
                return moved
    return replace(samples, unknown_ranges=(*samples.unknown_ranges, port.name))


def _first_guess(model: Runnable, preprocessing: Preprocessing, shapes: Shapes) -> SyntheticSamples:
    refuse_unknown_inputs(shapes, model.inputs)
    ports = [port._replace(dims=tuple(shapes.get(port.name, port.dims or ()))) for port in model.inputs]
    roles, scales, vocabularies = roles_of(ports), {}, {}
    if ports and not any(role.is_data for role in roles.values()):  # an error on one fixed input would say nothing
        advice = f"{option('input_shapes')} or " * any(port.dims is None for port in model.inputs)
        raise NoSamplesError(
            f"{model.name} does not show what values {some_names(roles)} may hold; pass {advice}{option('calibration')}"
        )
    if preprocessing and Role.PICTURE not in roles.values():
        raise OptionError(f"{image_options()} are for images, and no input of {model.name} takes any")
    for port in ports:
        if roles[port.name] == Role.PICTURE and port.dtype == "float32":
            preprocessing.order(ImageInput.of(port).channels)  # which refuses numbers for other channels
            scales[port.name] = [preprocessing if preprocessing.is_scale_given else CENTERED]
        elif roles[port.name] == Role.TOKENS:
            vocabularies[port.name] = Vocabulary([np.arange(port.table_rows or 1)])
    return SyntheticSamples(ports, roles, {}, scales, vocabularies)


def _that_run(samples: SyntheticSamples, model: Runnable, runtime: Runtime) -> SyntheticSamples:
    trial = Trial(model, runtime)
    try:
        found = trial.search(likely_shapes(samples.ports, samples.roles), samples.at)
        if found:
            samples = replace(samples, shapes=found[0], adjustment=found[1])
            short = shortened(samples.ports, samples.roles, samples.shapes)
            return replace(samples, short_shapes=short) if short and trial.suits(samples.at(short)) else samples
    except RunError as error:
        raise NoSamplesError(str(error)) from error
    advice = option("calibration")
    if any(port.is_open or not port.dims for port in samples.ports):
        advice = f"{option('input_shapes')} or {advice}"
    raise NoSamplesError(f"on made-up inputs, {trial.first_failure}; pass {advice}")
