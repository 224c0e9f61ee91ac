"""How much arithmetic each op does."""

import math

from graphopt.graph.op_graph import Graph
from graphopt.mnn.tables import BatchMatMulParam, MatMul, Op, OpType
from graphopt.mnn.weights import ANY_CONVOLUTION, DECONVOLUTIONS, Weights
from graphopt.options import Shapes
from graphopt.runtime.observation import in_batches, observe
from graphopt.runtime.process import Arrays
from graphopt.runtime.runnable import Runnable

_PRODUCTS = {OpType.MatMul, OpType.BatchMatMul}


def multiply_adds(graph: Graph, model: Runnable, sample: Arrays) -> dict[Op, int]:
    """Of each convolution and product of matrices, on this sample. `model` is the graph on disk."""
    ops = [op for op in graph.needed_for(graph.results) if op.type in ANY_CONVOLUTION | _PRODUCTS and op.inputs]
    names = list(dict.fromkeys(x.name for op in ops for x in (graph.output(op), *graph.inputs(op)[:2])))
    runs = (seen for batch in in_batches(names) for seen in observe(model, batch, [sample]))
    shapes = {name: x.shape for seen in runs for name, x in seen.items()}
    return {op: _count(graph, op, shapes) for op in ops}


def _count(graph: Graph, op: Op, shapes: Shapes) -> int:
    first, output = shapes[graph.input(op).name], math.prod(shapes[graph.output(op).name])
    if (weights := Weights.of(op)) is None:
        main = op.main
        is_turned = main.adjX if isinstance(main, BatchMatMulParam) else isinstance(main, MatMul) and main.transposeA
        return output * first[-2 if is_turned and len(first) > 1 else -1]
    kernel = shapes[graph.input(op, 1).name] if weights.are_inputs else weights.shape
    # Each output meets a row of weights; in a deconvolution, each input does.
    return (math.prod(first) if op.type in DECONVOLUTIONS else output) * math.prod(kernel[1:])
