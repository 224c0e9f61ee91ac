"""Have a model take an image's bytes as they are, and do its own preprocessing."""

from collections.abc import Sequence

import numpy as np

from graphopt.errors import OptionError, option
from graphopt.graph.ops.arrange import along, concat, convert, gather, permute, reshape, shape_of
from graphopt.graph.ops.builder import Builder, constant, emit, integers
from graphopt.graph.program import Program
from graphopt.mnn.interface import interface_of
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import CastParam, DataType, Input, OpType, Reshape
from graphopt.runtime.preprocessing import ImageInput, Preprocessing
from graphopt.text import some_names


def take_pixels(
    program: Program, name: str, preprocessing: Preprocessing, alpha: bool, shape: Sequence[int] | None
) -> list[int] | None:
    """The input becomes uint8 [N, H, W, C]. Returns `shape`, which is for the old input, as it is for the new."""
    ports = {port.name: port for port in interface_of(program.document.net).inputs}
    if name not in ports:
        raise OptionError(f"{option('image_input')} names '{name}', but the model's inputs are {some_names(ports, 10)}")
    port = ports[name]
    image = ImageInput.of(port, None if port.dims else shape)
    if port.dtype != "float32" or not image.leading:
        raise OptionError(
            f"{option('image_input')} needs a batch of float images, but '{name}' is {port.dtype} {port.dims}"
        )
    if alpha and image.channels == 1:
        raise OptionError(f"{option('alpha')} is for color images, but '{name}' has one channel")
    preprocessing.require_scale(name)
    order, dims = preprocessing.order(image.channels), image.pixel_dims(alpha)

    with program.rewriting() as (graph, *_), Builder(graph) as build:
        source = next(op for op in graph.scope.input_ops() if graph.output(op).name == name)
        old = graph.output(source)
        pixels = graph.divert(old, OpType.Identity, None)
        graph.rename(old, pixels.name)
        graph.rename(pixels, name)
        source.main = Input(dims=dims, dtype=DataType.DT_UINT8, dformat=Layout.NHWC)
        graph.forget_facts()
        assert old.producer is not None
        build.move_to(old.producer)
        # By way of rows, in which layouts are alike: so it is right however an app labels its tensor.
        x = emit(OpType.Cast, [pixels], CastParam(srcT=DataType.DT_UINT8, dstT=DataType.DT_FLOAT))
        rows = convert(emit(OpType.Reshape, [x], Reshape(dims=[-1, dims[-1]], dimType=Layout.NHWC)), Layout.NCHW)
        x = reshape(rows, concat([convert(shape_of(pixels, 0, 3), Layout.NCHW), integers(dims[-1:])], 0))
        axis = 1 if image.channels_first else 3
        x = permute(x, [0, 3, 1, 2]) if image.channels_first else x
        x = x if order == list(range(dims[-1])) else gather(x, integers(order), axis)
        # The shift stays an op of its own unless the optimizer can fold it, which it never does into padding.
        mean, std = (np.array(numbers, np.float32) for numbers in (preprocessing.mean, preprocessing.std))
        x = (x - along(constant(mean), axis, 4)) * along(constant(1 / std), axis, 4)
        if port.layout == "NHWC":  # whatever its axes mean, they must stay in this order
            x = permute(x, [0, 3, 1, 2])
        build.replace(old.producer, convert(x, Layout[port.layout]))
    return None if shape is None else ImageInput.of(port, shape).pixel_dims(alpha)
