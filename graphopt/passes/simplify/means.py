"""Average an image near the layout of its convolution. PyTorch writes every global pool as such a mean."""

from graphopt.compat.shapes import pool_loses_terms
from graphopt.graph.op_graph import Graph
from graphopt.graph.ops.arrange import convert, squeeze
from graphopt.graph.ops.pooling import global_mean, is_quicker_with_channels_last
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Op, OpType, ReductionParam, ReductionType
from graphopt.passes.fuse.paths import nc4hw4_source
from graphopt.passes.rules import rule

_IMAGE_AXES = {Layout.NCHW: [2, 3], Layout.NHWC: [1, 2]}


@rule(OpType.Reduction)
def speed_up_means(graph: Graph, op: Op) -> bool:
    """Make a mean over the height and width of an NC4HW4 tensor a pool, or sum it with its channels last."""
    x, main = graph.input(op), op.main
    if not isinstance(main, ReductionParam) or main.operation != ReductionType.MEAN:
        return False
    axes = graph.input(op, 1).constant if len(op.inputs) > 1 else main.dim
    image = nc4hw4_source(x)
    if image is None or axes is None or image.fact.rank != 4 or not x.is_float or x.layout not in _IMAGE_AXES:
        return False
    if sorted(axis % 4 for axis in axes) != _IMAGE_AXES[x.layout] or image.dims[2:] == (1, 1):
        return False
    is_pooled = not pool_loses_terms(graph.facts.as_declared.of(image.index).dims)
    if not is_pooled and (x.layout == Layout.NHWC or not is_quicker_with_channels_last(image)):
        return False
    mean = convert(global_mean(image, is_pooled=is_pooled), x.layout)
    graph.replace(op, mean if main.keepDims else squeeze(mean, _IMAGE_AXES[x.layout]))
    return True
