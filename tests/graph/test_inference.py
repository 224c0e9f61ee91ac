"""What we infer of each tensor must be what the runtime computes."""

import itertools
import re

import numpy as np
import pytest

import graphopt
from graphopt.inference.base import INFERENCES
from graphopt.inference.facts import input_facts
from graphopt.inference.sizes import Symbols, exact_quotient, fresh, product
from graphopt.mnn import tables as t
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import OpType
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import Runnable
from tests.frontends.onnx.models import ints, normal, parsed
from tests.support.nets import Builder
from tests.support.places import ROOT, fixture_models, real_models
from tests.support.samples import sample_for


def assert_facts_hold(path, sample):
    """Returns the share of tensors whose sizes were all inferred, given the inputs'."""

    model = graphopt.load(path)
    graph = model.graph
    tensors = [tensor for op in graph if op.inputIndexes for tensor in op.outputIndexes]
    with Runtime() as runtime:
        runtime.load(Runnable.of(path).giving(list(map(graph.tensor_name, tensors))))
        truth = runtime.run(sample)
    for shapes in ({}, {name: array.shape for name, array in sample.items()}):
        graph.facts.start_from(input_facts(graph.scope, shapes=shapes))
        meaning = {}
        for tensor in tensors:
            name, fact = graph.tensor_name(tensor), graph.fact(tensor)
            value, layout = truth[name], truth.layouts[name]
            where = name, graph.producer(tensor), fact
            assert fact.dtype in (None, value.dtype.name) and fact.rank in (None, value.ndim), where
            assert fact.layout is None or fact.layout.name == layout, where
            pairs = [*zip(fact.dims or (), value.shape, strict=False)]
            pairs += (
                zip(fact.value.ravel().tolist(), value.ravel().tolist(), strict=True) if fact.value is not None else []
            )
            for size, actual in pairs:
                expected = size if isinstance(size, int | float) else meaning.setdefault(size, actual)
                assert expected == pytest.approx(actual, rel=1e-5), where
    return np.mean([graph.fact(tensor).fixed_dims is not None for tensor in tensors])


@pytest.mark.parametrize("path", fixture_models() + real_models(runnable=True))
def test_on_real_models(path):
    assert assert_facts_hold(path, sample_for(path)) > 0.9 or "silero" in path.name  # whose ops are in subgraphs


def test_window_sizes(tmp_path):
    b = Builder()
    x = b.input(1, 4, 11, 8)
    for kernel, stride, pad, mode in itertools.product([1, 2, 3], [1, 2, 3], [0, 1], ["CAFFE", "VALID", "SAME"]):
        if pad < kernel and (mode == "CAFFE" or not pad):
            window = {"strideX": stride, "strideY": 1 + stride % 2, "padX": pad}
            b.conv(x, 4, 4, kernel, dilateY=2, padMode=t.PadMode[mode], **window)
            b.conv(x, 4, 4, kernel, OpType.Deconvolution, padMode=t.PadMode[mode], **window)
            b.conv(x, 4, 4, kernel, pads=[pad, 0, 2, 1], strideY=stride)
            for ceil in (False, True):
                pool = t.Pool(kernelX=kernel, kernelY=kernel, padType=t.PoolPadType[mode], ceilModel=ceil, **window)
                b.op(OpType.Pooling, [x], pool)
    for main in (
        t.Interp(widthScale=2, heightScale=3),
        t.Interp(outputWidth=5, outputHeight=7),
        t.Interp(widthScale=1.5, heightScale=1),
    ):
        main.resizeType = 1
        b.op(OpType.Interp, [x], main)
    assert assert_facts_hold(b.write(tmp_path / "m.mnn"), b.sample) > 0.8


@pytest.mark.parametrize("layout", [Layout.NCHW, Layout.NHWC, Layout.NC4HW4])
def test_between_depth_and_space(layout, tmp_path):
    b = Builder()
    x = b.input(1, 8, 6, 12, layout=layout)
    for kind in (OpType.DepthToSpace, OpType.SpaceToDepth):
        b.op(kind, [x], t.DepthSpaceParam(blockSize=2))
    assert assert_facts_hold(b.write(tmp_path / "m.mnn"), b.sample) == 1


def test_slices_and_integer_arithmetic(tmp_path):
    b = Builder()
    shape = b.op(OpType.Shape, [b.plain_input(2, 3, 5, 7)], defaultDimentionFormat=Layout.NCHW)
    for start, stop, step in itertools.product([0, 1, -1, -3], [2, 4, -1, 1 << 30], [1, 2]):
        if range(4)[start:stop]:
            begin, end, stride = (b.const([number]) for number in (start, stop, step))
            b.op(OpType.StridedSlice, [shape, begin, end, stride], t.StridedSliceParam())
            b.op(OpType.StridedSlice, [shape, begin, end, b.const([0]), stride], t.StridedSliceParam(fromType=1))
            b.op(OpType.StridedSlice, [shape, begin, end, stride], t.StridedSliceParam(beginMask=1))
    for start in (0, 2, -1):
        b.op(
            OpType.StridedSlice,
            [shape, b.const([start]), b.const([start + 1]), b.const([1])],
            t.StridedSliceParam(shrinkAxisMask=1, endMask=int(start < 0)),
        )
        b.op(OpType.SliceTf, [shape, b.const([start]), b.const([-1])])
    mixed = b.const([-7, 7, -1, 2])
    for name in [
        "ADD",
        "SUB",
        "MUL",
        "REALDIV",
        "FLOORDIV",
        "MOD",
        "MINIMUM",
        "MAXIMUM",
        "LESS",
        "EQUAL",
        "GREATER_EQUAL",
    ]:
        b.binary(name, mixed, shape), b.binary(name, shape, mixed), b.binary(name, shape, shape)
    b.op(OpType.Reduction, [shape], t.ReductionParam(operation=t.ReductionType.PROD))
    b.op(OpType.Range, [b.const(1), b.op(OpType.Size, [0]), b.const(50)])
    b.op(OpType.Tile, [shape, b.const([2])])
    b.op(OpType.BroadcastTo, [shape, b.const([2, 1])])
    b.op(OpType.Pack, b.op(OpType.Unpack, [shape], t.Axis(), outputs=4)[::-1], t.PackParam())
    b.op(OpType.Slice, [0], t.Slice(axis=3, slicePoints=[2, 3]), outputs=3)
    b.op(OpType.Slice, [0], t.Slice(axis=3, slicePoints=[2, -1], sourceType=t.NetSource.TENSORFLOW), outputs=2)
    b.op(OpType.Shape, [b.convert(0, Layout.NCHW, Layout.NC4HW4)])
    b.op(OpType.Rank, [0], defaultDimentionFormat=Layout.NCHW)
    b.cast(b.cast(b.const([-1.7, 2.9]), t.DataType.DT_INT32), t.DataType.DT_BOOL)
    assert assert_facts_hold(b.write(tmp_path / "m.mnn"), b.sample) == 1


def test_the_algebra_of_open_sizes():
    symbols, a, b = Symbols(), fresh(), fresh()
    assert exact_quotient(product([a, 384, b]), product([b, 32, a])) == 12
    assert exact_quotient(product([a, 3]), 2) is None and exact_quotient(a, b) is None
    assert symbols.add(a, b) == symbols.add(b, a) != symbols.add(a, a) == product([2, a])
    assert symbols.broadcast(symbols.broadcast(a, b), a) == symbols.broadcast(b, a) not in (a, b)


WRITTEN_BY_THE_IMPORTER = {
    "GatherND": "y = GatherND(x, pairs)",
    "ScatterElements": "y = ScatterElements<axis=1>(x, rows, x)",
    "TopK": "y, at = TopK(x, two)",
    "ArgMax": "y = ArgMax<axis=1>(x)",
    "ArgMin": "y = ArgMin<axis=2, keepdims=0>(x)",
    "LSTM": "y, h, c = LSTM<hidden_size=3>(x, w12, r12)",
    "RNN": "y, h = RNN<hidden_size=3>(x, w3, r3)",
    "GRU": "y, h = GRU<hidden_size=3, linear_before_reset=1>(x, w9, r9)",
    "CumSum": "y = CumSum(x, one)",
    "GatherElements": "y = GatherElements<axis=1>(x, rows)",
    "If": "top = ReduceMax<keepdims=0>(x) flag = Cast<to=9>(top) "
    "y = If(flag) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Abs(x) }>",
}


def converted(nodes, path, optimize=False):
    weights = {f"{kind}{rows}": normal(1, rows, size) for kind, size in (("w", 8), ("r", 3)) for rows in (3, 9, 12)}
    indexes = {"pairs": ints(0, 1, 1, 2).reshape(2, 2), "rows": np.indices((2, 3, 8))[1], "two": ints(2)}
    model = parsed(f"(float[2,3,8] x) => (y) {{ {nodes} }}", one=np.array(1), last=ints(-1), **weights, **indexes)
    graphopt.convert(model, path, optimize=optimize)
    return path


@pytest.mark.parametrize("op", WRITTEN_BY_THE_IMPORTER)
def test_on_the_ops_that_the_importer_writes(op, tmp_path):
    assert assert_facts_hold(converted(WRITTEN_BY_THE_IMPORTER[op], tmp_path / "m.mnn"), {"x": normal(2, 3, 8)}) == 1


def test_every_op_that_we_write_has_a_rule():
    sources = [
        path
        for folder in ("frontends/onnx", "frontends/tflite", "frontends/common", "graph/ops", "passes", "quantization")
        for path in (ROOT / "graphopt" / folder).rglob("*.py")
        if path.name not in ("extremes.py", "spare_channels.py")  # which only read ops
    ]
    named = {name for path in sources for name in re.findall(r"OpType\.(\w+)", path.read_text("utf-8"))}
    # An Input is declared, and an Extra only stands in for a node that was refused.
    assert named - {kind.name for kind in INFERENCES} == {"Input", "Extra"}


@pytest.mark.parametrize("op", ["GatherND", "ScatterElements", "TopK", "LSTM", "If"])
def test_a_fusion_does_not_depend_on_the_op_before_it(op, tmp_path):
    norm = """
        mean = ReduceMean(v, last) centered = Sub(v, mean) square = Mul(centered, centered)
        variance = ReduceMean(square, last) epsilon = Constant<value_float=1e-5>() sum = Add(variance, epsilon)
        deviation = Sqrt(sum) y = Div(centered, deviation)"""
    plain = converted(re.sub(r"\by\b", "v", WRITTEN_BY_THE_IMPORTER[op]) + norm, tmp_path / "plain.mnn")
    report = graphopt.optimize(plain, tmp_path / "m.mnn", verify=True)
    assert report.optimize.op_counts_after["LayerNorm"] == 1
