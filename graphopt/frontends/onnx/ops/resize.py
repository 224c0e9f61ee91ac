"""Resize, Upsample and GridSample."""

import functools

from graphopt.errors import Refusal
from graphopt.frontends.onnx.folding import Ambiguous
from graphopt.frontends.onnx.node import Node, lowers
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.antialias import resize_antialiased
from graphopt.graph.ops.arrange import item, length
from graphopt.graph.ops.compute import maximum, minimum, to_float, to_int
from graphopt.graph.ops.grid_sample import GridSampler, grid_sample
from graphopt.graph.ops.resize import LINEAR_MODES, ROUNDS_BY_SCALE, ResizedAxis, ResizeMethod, resize


def _method_of(node: Node) -> ResizeMethod:
    if node.opset < 11:
        return ResizeMethod(node.choice("mode", "nearest", "linear"), "asymmetric", ROUNDS_BY_SCALE, 0, False)
    node.ignore("extrapolation_value")  # of tf_crop_and_resize
    coordinates = (*LINEAR_MODES, "pytorch_half_pixel", "half_pixel_symmetric", "tf_half_pixel_for_nn")
    return ResizeMethod(
        node.choice("mode", "nearest", "linear", "cubic"),
        node.choice("coordinate_transformation_mode", *coordinates),
        node.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        node.attribute("cubic_coeff_a", -0.75),
        bool(node.attribute("exclude_outside", 0)),
    )


@lowers("Resize", "Upsample", limits="No `tf_crop_and_resize`")
def resized(node: Node) -> Tensor:
    x, method, axes = node[0], _method_of(node), _changed_axes(node)
    if method.coordinates == "align_corners" and not all(axis.is_exact for axis in axes.values()):
        raise Ambiguous("runtimes disagree on align_corners with scales that may give a fractional size")
    if node.attribute("antialias", 0):
        if method.mode == "nearest":
            raise Refusal("antialias needs the mode linear or cubic")
        return resize_antialiased(x, axes, method)
    return resize(x, axes, method)


def _changed_axes(node: Node) -> dict[int, ResizedAxis]:
    x, sizes, axes = node[0], node.optional(3), {}
    numbers = [x.axis(axis) for axis in node.attribute("axes") or range(x.rank)]
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy != "stretch" and sizes is not None and sizes.size != 0:
        lengths = {number: to_float(length(x, number)) for number in numbers}
        ratios = (to_float(item(sizes, position)) / size for position, size in enumerate(lengths.values()))
        scale = functools.reduce(minimum if policy == "not_larger" else maximum, ratios)
        return {
            number: ResizedAxis(length(x, number), to_int(size * scale + 0.5), scale, True)
            for number, size in lengths.items()
        }
    for position, number in enumerate(numbers):
        size = length(x, number)
        if sizes is None or sizes.size == 0:
            scale = item(node[2] if node.opset >= 11 else node.given("scales", 1) or node[1], position)
            if scale.number != 1:
                axes[number] = ResizedAxis(size, to_int(to_float(size) * scale), scale, True)
        elif item(sizes, position).elements != [x.dims[number]]:
            new_size = item(sizes, position)
            axes[number] = ResizedAxis(size, new_size, to_float(new_size) / to_float(size), False)
    return axes


@lowers("GridSample")
def sampled(node: Node) -> Tensor:
    mode = node.choice("mode", "linear", "bilinear", "nearest", "cubic", "bicubic").removeprefix("bi")
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    return grid_sample(node[0], node[1], GridSampler(mode, padding, bool(node.attribute("align_corners", 0))))
