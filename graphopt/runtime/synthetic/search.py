"""Find out what a model's inputs take, by running it."""

from dataclasses import replace

import numpy as np

from graphopt.errors import RunError, option
from graphopt.graph.op_graph import Graph
from graphopt.options import Shapes
from graphopt.runtime.input_arrays import refuse_unknown_inputs
from graphopt.runtime.preprocessing import ImageInput, Preprocessing
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.synthetic.pixel_range import CENTERED, first_layers, pixel_range
from graphopt.runtime.synthetic.roles import Role, roles_of
from graphopt.runtime.synthetic.samples import SyntheticSamples
from graphopt.runtime.synthetic.sizes import likely_shapes
from graphopt.runtime.synthetic.tokens import Vocabulary
from graphopt.runtime.synthetic.trial import Trial
from graphopt.runtime.target import calibration_target


class NoSamplesError(RunError):
    """The model does not run on anything that we can make up."""


def make_samples(graph: Graph, model: Runnable, preprocessing: Preprocessing, input_shapes: Shapes) -> SyntheticSamples:
    refuse_unknown_inputs(input_shapes, model.inputs)
    model = model.on(calibration_target())
    ports = [port._replace(dims=tuple(input_shapes.get(port.name, port.dims or ()))) for port in model.inputs]
    roles = roles_of(ports)
    pictures = [port for port in ports if roles[port.name] == Role.PICTURE and port.dtype == "float32"]
    scale = preprocessing if preprocessing.is_scale_given else CENTERED
    for port in pictures:
        scale.order(ImageInput.of(port).channels)  # which refuses numbers for other channels
    vocabularies = {
        port.name: Vocabulary(np.arange(port.table_rows or 1)) for port in ports if roles[port.name] == Role.TOKENS
    }
    samples = SyntheticSamples(ports, roles, {}, {port.name: scale for port in pictures}, vocabularies)
    with Runtime() as runtime:
        samples = _that_run(samples, model, runtime)
        for port in () if preprocessing.is_scale_given else pictures:
            if layers := first_layers(graph, port.name):
                runtime.load(model.giving(layers))
                found = pixel_range([runtime.run(sample) for sample in samples.of_kind(0, 2)])
                samples = replace(samples, scales={**samples.scales, port.name: found})
    return samples


def _that_run(samples: SyntheticSamples, model: Runnable, runtime: Runtime) -> SyntheticSamples:
    trial = Trial(model, runtime)
    guesses = likely_shapes(samples.ports, samples.roles, {})
    try:
        found = trial.search(guesses, lambda shapes: replace(samples, shapes=shapes).sample(0, 0))
    except RunError as error:
        raise NoSamplesError(str(error)) from error
    if found:
        return replace(samples, shapes=found[0], adjustment=found[1])
    advice = option("calibration")
    if any(port.is_open or not port.dims for port in samples.ports):
        advice = f"{option('input_shapes')} or {advice}"
    raise NoSamplesError(f"on made-up inputs, {trial.first_failure}; pass {advice}")
