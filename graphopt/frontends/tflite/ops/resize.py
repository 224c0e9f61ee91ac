"""Resizes."""

from graphopt.errors import Refusal
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.node import Node, lowers
from graphopt.frontends.tflite.value import channels_first
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import arange, item, length, reshape
from graphopt.graph.ops.compute import floats_only, maximum, to_float, to_int
from graphopt.graph.ops.resize import ResizedAxis, ResizeMethod, resize


class _Method(ResizeMethod):
    def nearest(self, axis: ResizedAxis, count: Tensor) -> Tensor:
        """With LiteRT's own steps in float32, whose rounding decides where a source lies between two pixels."""
        at, size, new_size = to_float(arange(0, count)), to_float(axis.size), to_float(axis.new_size)
        if self.coordinates == "align_corners":
            return to_int(at * ((size - 1) / maximum(new_size - 1, 1)) + 0.5)
        return to_int((at if self.coordinates == "asymmetric" else at + 0.5) * (size / new_size))


@lowers("RESIZE_BILINEAR", limits="Floats and quantized tensors")
def bilinear(node: Node) -> Tensor:
    floats_only(node.value(0).held)
    return _resized(node, "linear", node.options(t.ResizeBilinearOptions))


@lowers("RESIZE_NEAREST_NEIGHBOR")
def nearest(node: Node) -> Tensor:
    return _resized(node, "nearest", node.options(t.ResizeNearestNeighborOptions))


def _resized(node: Node, mode: str, options: t.ResizeBilinearOptions | t.ResizeNearestNeighborOptions) -> Tensor:
    if options.align_corners and options.half_pixel_centers:
        raise Refusal("it has both align_corners and half_pixel_centers")
    coordinates = (
        "align_corners" if options.align_corners else "half_pixel" if options.half_pixel_centers else "asymmetric"
    )
    x, sizes, axes = node.in_order(0, channels_first(4)), reshape(node[1], [2]), {}
    for axis in (2, 3):
        size, new_size = length(x, axis), item(sizes, axis - 2)
        if new_size.number is not None and new_size.number < 1:
            raise Refusal("its size is not positive")
        if new_size.elements != [x.dims[axis]]:
            axes[axis] = ResizedAxis(size, new_size, to_float(new_size) / to_float(size), False)
    return resize(x, axes, _Method(mode, coordinates, "floor", 0, False))
