"""Give two models the same inputs, even if one takes pixels where the other takes floats."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from graphopt.errors import OptionError, RunError, option
from graphopt.mnn.interface import Port, next_state
from graphopt.runtime.input_arrays import seeded_sample
from graphopt.runtime.options import Verify
from graphopt.runtime.preprocessing import ImageInput
from graphopt.runtime.runnable import CALLS_WITH_STATE, Runnable
from graphopt.runtime.samples import SampleSet, image_options, with_images


def with_same_state(reference: Runnable, candidate: Runnable) -> tuple[Runnable, Runnable]:
    """LiteRT holds the state that a converted model takes and gives. A run of either is then several calls."""
    own = {port.name for port in reference.inputs}
    state = [port for port in candidate.inputs if port.name not in own and next_state(port.name) in candidate.outputs]
    if reference.engine != "tflite" or not state:
        return reference, candidate
    carried = {next_state(port.name) for port in state}
    inputs = [port for port in candidate.inputs if port not in state]
    outputs = [name for name in candidate.outputs if name not in carried]
    reference = replace(reference, details={**reference.details, "calls": CALLS_WITH_STATE})
    return reference, replace(candidate, inputs=inputs, outputs=outputs, state=state)


def matched(reference: Runnable, candidate: Runnable, options: Verify) -> tuple[Runnable, Verify]:
    """The reference with the candidate's inputs, and the options that are left for the samples."""
    theirs, ports, prepare = {port.name: port for port in candidate.inputs}, [], dict(reference.prepare)
    shapes, preprocessing = dict(options.input_shapes), options.preprocessing
    for port in reference.inputs:
        other = theirs.get(port.name, port)
        if (port.dtype, other.dtype) == ("float32", "uint8") and other.dims and len(other.dims) == 4:
            image = ImageInput.of(port if port.dims else port._replace(dims=(-1,) * 4))
            prepare[port.name] = partial(preprocessing.apply, image=image)
            if port.name in shapes:  # in either's layout
                shapes[port.name] = ImageInput.of(port, shapes[port.name]).pixel_dims(alpha=other.dims[-1] == 4)
            port = other._replace(layout=port.layout)
        if reference.engine == "tflite" and port.dims and other.dims and len(port.dims) == len(other.dims):
            # Its conversion may have replaced even a fixed dimension.
            sizes = tuple(new if new > 0 else old for old, new in zip(port.dims, other.dims, strict=True))
            port = port._replace(dims=sizes) if port.layout == other.layout else port
        # A rewrite may have fixed the original's dynamic dimensions.
        ports.append(port._replace(dims=other.dims) if port.is_open or not port.dims else port)
    if prepare:
        options = replace(options, mean=None, std=None, bgr=False, input_shapes=shapes)
    reference = replace(reference, inputs=ports, prepare=prepare)
    _refuse_other_interface(reference, candidate)
    return reference, options


def samples_for(ports: Sequence[Port], options: Verify) -> SampleSet:
    preprocessing = options.preprocessing
    if options.inputs is not None:
        return SampleSet(with_images(options.inputs, preprocessing, options.fit, options.input_shapes), ports)
    if preprocessing or options.fit:
        raise OptionError(f"{image_options()} are for images; name some with {option('Verify.inputs')}")
    return SampleSet(seeded_sample(ports, options.input_shapes), ports)


def _refuse_other_interface(a: Runnable, b: Runnable) -> None:
    inputs_a, inputs_b = (sorted(f"{port.name} ({port.dtype})" for port in model.inputs) for model in (a, b))
    if inputs_a != inputs_b:
        raise RunError(f"{a.name} takes {', '.join(inputs_a)}, but {b.name} takes {', '.join(inputs_b)}")
    if set(a.outputs) != set(b.outputs):
        raise RunError(f"{a.name} gives {', '.join(a.outputs)}, but {b.name} gives {', '.join(b.outputs)}")
