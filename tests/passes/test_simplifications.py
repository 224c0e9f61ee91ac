"""Each simplification on the real runtime: where it fires, and where it must not."""

import numpy as np
import pytest

import graphopt
from graphopt.mnn import tables as t
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import DataType, OpType
from tests.support.optimizing import optimized

C4, NCHW, NHWC = Layout.NC4HW4, Layout.NCHW, Layout.NHWC


def length(b, x, axis):
    shape = b.op(OpType.Shape, [x], defaultDimentionFormat=NCHW)
    return b.op(OpType.Unsqueeze, [b.op(OpType.GatherV2, [shape, b.const(axis)])], t.SqueezeParam(squeezeDims=[0]))


def reshape(b, x, *parts):
    """Each part is a number, or a tensor in a list."""
    shape = b.op(OpType.Concat, [part[0] if isinstance(part, list) else b.const([part]) for part in parts], t.Axis())
    return b.op(OpType.Reshape, [x, shape], t.Reshape())


def permute(b, x, *order):
    return b.op(OpType.Permute, [x], t.Permute(dims=list(order)))


def test_a_computed_shape_becomes_a_constant_and_the_input_stays_resizable(b, left):
    x = b.plain_input(2, 5, 12)
    reshape(b, x, [length(b, x, 0)], [length(b, x, 1)], 3, 4)
    assert left(samples=[{"x": b.normal(3, 7, 12)}]) == {"Reshape": 1}


def test_a_shape_that_must_be_computed_is_computed_once(b, left):
    x = b.plain_input(2, 5, 12)
    outputs = [reshape(b, y, [length(b, y, 1)], [length(b, y, 0)], 12) for y in (b.unary("ABS", x), b.unary("TANH", x))]
    ops = left(*outputs, samples=[{"x": b.normal(3, 7, 12)}])
    assert (ops["Shape"], ops["Concat"], ops["Reshape"]) == (1, 1, 2)


def test_the_shapes_of_two_inputs_are_not_taken_to_be_equal(b, left):
    x, y = b.plain_input(2, 6), b.plain_input(2, 6, name="y")
    outputs = [
        b.cast(b.op(OpType.Shape, [tensor], defaultDimentionFormat=NCHW)) for tensor in (x, y, b.binary("ADD", x, y))
    ]
    assert left(*outputs, samples=[{"x": b.normal(1, 6), "y": b.normal(4, 1)}])["Shape"] == 3


@pytest.mark.parametrize("options", [{"static": True}, {"input_shapes": {"x": [2, 5, 12]}}])
def test_fixed_sizes_fold_the_rest(options, b, run, tmp_path):
    x = b.plain_input(2, 5, 12)
    reshape(b, x, [length(b, x, 1)], [length(b, x, 0)], 12)
    report, ops = optimized(b, run, tmp_path, **options)
    assert ops == {"Reshape": 1} and report.notes == ["'x' must now have the shape [2, 5, 12]"]


def test_a_zero_in_a_tensorflow_shape_is_not_a_copy(b, left):
    x = b.input(2, 8, 3, 3)
    b.op(OpType.Reshape, [x, b.const([2, 9, 1, 8], layout=NHWC)], t.Reshape(dimType=NHWC))
    b.op(OpType.Reshape, [len(b.names) - 1], t.Reshape(dims=[2, 8, 3, 3]))
    assert left(static=True) == {"Reshape": 2}


@pytest.mark.parametrize(("axis", "fixed"), [(1, True), (0, False)])
def test_slice_bounds(axis, fixed, b, left):
    x = b.plain_input(4, 6)
    b.op(OpType.StridedSlice, [x, b.const([1]), length(b, x, axis), b.const([1])], t.StridedSliceParam(fromType=1))
    assert ("Shape" not in left(samples=[{"x": b.normal(3, 9)}])) == fixed


def test_constants_are_folded(b, left):
    weights = b.unary("SQRT", b.binary("ADD", permute(b, b.const(b.normal(40, 50) ** 2), 1, 0), b.const(1.0)))
    b.binary("MUL", b.plain_input(50, 40), weights)
    assert left() == {"BinaryOp": 1}


@pytest.mark.parametrize(
    "make",
    [
        lambda b: b.op(OpType.Fill, [b.const([50, 40]), b.const(2.0)]),
        lambda b: b.cast(b.const(np.ones((50, 40)), "uint8")),
        lambda b: b.unary("ABS", b.const(b.normal(40), kind=OpType.TrainableParam)),
    ],
)
def test_folding_does_not_grow_the_model_or_freeze_a_parameter(make, b, left):
    b.binary("MUL", b.plain_input(50, 40), make(b))
    assert sum(left().values()) >= 2


def test_equal_ops_and_constants_are_merged(b, run, tmp_path):
    x, table = b.plain_input(50, 40), b.normal(50, 40)
    first, second = (b.unary("TANH", b.binary("MUL", x, b.const(table))) for _ in range(2))
    b.binary("ADD", first, second)
    assert optimized(b, run, tmp_path)[0].op_counts_after == {"BinaryOp": 2, "Input": 1, "Const": 1, "UnaryOp": 1}


def test_nearly_equal_ones_are_not(b, left):
    x, weights = b.input(1, 32, 3, 3), b.normal(32, 32, 3, 3)
    first = b.conv(x, 32, 32, weights=weights)
    weights[7, 7] += 1
    second = b.conv(x, 32, 32, weights=weights)
    b.last.main.bias = b.ops[1].main.bias
    b.binary("SUB", first, second)
    assert left()["Convolution"] == 2


def test_equal_outputs_both_stay(b, left):
    x = b.plain_input(3, 3)
    assert left(b.unary("ABS", x), b.unary("ABS", x)) == {"UnaryOp": 2}


def test_random_and_unknown_ops_are_left_alone(b, tmp_path):
    shape = b.const([4])
    b.op(OpType.Extra, [shape], t.Extra(type="Log"))  # nothing reads it
    b.binary("SUB", *(b.op(OpType.RandomUniform, [shape], t.RandomUniform()) for _ in range(2)))
    assert graphopt.load(b.write(tmp_path / "m.mnn")).optimize().changes == {}


def test_dead_ops_go_and_unused_inputs_stay(b, left):
    x = b.plain_input(3, 3)
    b.unary("ABS", b.plain_input(3, 3, name="unused"))
    b.unary("NEG", x)
    assert left() == {"UnaryOp": 1, "Shape": 1}  # without a reader, a Session would not know the input


IDENTITIES = [
    lambda b, x: b.op(OpType.Identity, [x]),
    lambda b, x: b.binary("MUL", b.const([1.0]), x),
    lambda b, x: b.binary("SUB", x, b.const(0.0)),
    lambda b, x: b.cast(x),
    lambda b, x: b.op(OpType.Concat, [x], t.Axis(axis=1)),
    lambda b, x: b.convert(x, NCHW, NCHW),
    lambda b, x: permute(b, permute(b, x, 1, 2, 0), 2, 0, 1),
    lambda b, x: b.convert(b.convert(x, NCHW, C4), C4, NCHW),
    lambda b, x: b.op(OpType.Tile, [x, b.const([1, 1, 1])]),
    lambda b, x: b.op(OpType.Padding, [x, b.const([0] * 6)]),
    lambda b, x: b.op(
        OpType.Squeeze, [b.op(OpType.Unsqueeze, [x], t.SqueezeParam(squeezeDims=[1]))], t.SqueezeParam(squeezeDims=[1])
    ),
    lambda b, x: b.op(
        OpType.StridedSlice, [x, b.const([0]), b.const([1 << 30]), b.const([1])], t.StridedSliceParam(fromType=1)
    ),
]


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("identity", IDENTITIES)
def test_identities(identity, last, b, left):
    y = identity(b, b.unary("TANH", b.plain_input(3, 3, 3)))
    if not last:
        b.unary("ABS", y)
    assert left() == {"UnaryOp": 1 if last else 2}


def test_dropout(b, left):
    b.op(OpType.Dropout, [b.unary("ABS", b.plain_input(3, 3))], name="y")
    assert left(expected={"y": np.abs(b.sample["x"])}) == {"UnaryOp": 1}


@pytest.mark.parametrize(
    "almost",
    [
        lambda b, x: b.binary("MUL", x, b.const(np.ones((2, 1, 1, 1), "float32"))),
        lambda b, x: b.binary("SUB", b.const(0.0), x),
        lambda b, x: b.binary("ADD", x, b.const(0.0), activationType=1),
        lambda b, x: permute(b, x, 0, 2, 1),
        lambda b, x: b.convert(b.convert(x, NCHW, NHWC), NHWC, NCHW),  # the runtime scrambles it at this rank
        lambda b, x: b.cast(b.cast(x, DataType.DT_INT32)),
        lambda b, x: b.op(
            OpType.StridedSlice,
            [x, b.const([0]), b.const([0]), b.const([-1])],
            t.StridedSliceParam(beginMask=1, endMask=1),
        ),
    ],
)
def test_what_only_looks_like_an_identity(almost, b, left):
    b.unary("TANH", almost(b, b.plain_input(3, 3, 3, value=b.normal(3, 3, 3) * 4)))
    assert sum(left(static=True).values()) > 1


def test_an_identity_between_an_input_and_an_output_stays(b, left):
    b.op(OpType.Identity, [b.plain_input(3)])
    assert left() == {"Identity": 1}


def test_chains_of_reshapes_and_of_permutes(b, left):
    x = b.op(OpType.Flatten, [b.plain_input(2, 3, 4, 5)], t.Flatten(axis=1))
    x = b.op(OpType.Reshape, [b.op(OpType.ExpandDims, [x], t.ExpandDims(axis=2))], t.Reshape(dims=[0, 6, 10]))
    b.op(OpType.Transpose, [permute(b, x, 1, 0, 2), b.const([0, 2, 1])], t.Transpose())
    assert left(samples=[{"x": b.normal(5, 3, 2, 10)}]) == {"Reshape": 1, "Permute": 1}


def test_a_chain_that_ends_in_a_scalar(b, left):
    x = b.op(OpType.Flatten, [b.plain_input(1, 1, 1)], t.Flatten(axis=1))
    b.unary("ABS", b.op(OpType.Squeeze, [x], t.SqueezeParam(squeezeDims=[0, 1])))
    assert left() == {"Reshape": 1, "UnaryOp": 1}


def test_a_permute_with_another_reader_is_kept(b, left):
    first = permute(b, b.plain_input(2, 3, 4), 1, 0, 2)
    assert left(b.unary("ABS", first), permute(b, first, 0, 2, 1))["Permute"] == 2


@pytest.mark.parametrize(("axis", "merged"), [(4, True), (3, False)])
def test_softmax_between_reshapes(axis, merged, b, left):
    x = b.plain_input(1, 1, 2, 3, 4)
    y = b.op(OpType.Softmax, [b.op(OpType.Flatten, [x], t.Flatten(axis=axis))], t.Axis(axis=-1))
    b.op(OpType.Reshape, [y, b.op(OpType.Shape, [x], defaultDimentionFormat=NCHW)], t.Reshape())
    assert (left(samples=[{"x": b.normal(1, 1, 1, 5, 2)}]) == {"Softmax": 1}) == merged


@pytest.mark.parametrize("layout", [NCHW, NHWC, C4])
@pytest.mark.parametrize("axis", [1, -1])
def test_a_long_softmax_gets_the_rank_that_vulkan_declines(layout, axis, b, left):
    b.op(OpType.Softmax, [b.convert(b.input(2, 20, 3, 40), C4, layout)], t.Axis(axis=axis))
    ops = left()
    assert ops["Softmax"] == ops["Unsqueeze"] == ops["Squeeze"] == 1


@pytest.mark.parametrize("layout", [NCHW, NHWC])
def test_conversions_move_until_they_cancel(layout, b, left):
    x = b.input(2, 8, 5, 6)
    p, q = (b.convert(b.conv(x, 8, 6, kernel=1), C4, layout) for _ in range(2))
    factors = b.const(b.normal(*((6,) if layout == NHWC else (1, 6, 1, 1))), layout=layout)
    mixed = b.binary("MUL", b.binary("ADD", b.unary("TANH", p), q), factors)
    joined = b.op(OpType.Concat, [mixed, b.binary("MAXIMUM", p, q)], t.Axis(axis=-1 if layout == NHWC else 1))
    b.conv(b.convert(joined, layout, C4), 12, 4, padX=1)
    assert "ConvertTensor" not in left(samples=[{"x": b.normal(1, 8, 3, 4)}])


@pytest.mark.parametrize("between", ["LOG", "RECIPROCAL"])
def test_ops_that_would_poison_the_padding_do_not_move(between, b, left):
    y = b.convert(b.conv(b.input(1, 8, 5, 5), 8, 6), C4, NCHW)
    b.conv(b.convert(b.unary(between, b.binary("ADD", b.unary("ABS", y), b.const(0.5))), NCHW, C4), 6, 4)
    assert left()["ConvertTensor"] == 2


def test_subgraphs_are_optimized_and_keep_their_names(b, left):
    def body(inner, x):
        y = inner.convert(inner.conv(inner.convert(x, NCHW, C4), 8, 8, kernel=1), C4, NCHW)
        y = inner.op(OpType.ReLU, [inner.binary("MUL", y, inner.const(2.0))], t.Relu())
        return inner.op(OpType.Identity, [reshape(inner, y, [length(inner, x, 0)], -1)])

    b.branch(b.plain_input(2, 8, 3, 3), (2, 8, 3, 3), body, body)
    other = {"x": b.normal(1, 8, 2, 5), "condition": np.array([0], "int32")}
    expected = {"If": 1, "Convolution": 2, "ConvertTensor": 4, "Reshape": 2}
    ops = left(samples=[other])
    assert {kind: ops[kind] for kind in expected} == expected
    assert not {"BinaryOp", "ReLU", "Identity"} & ops.keys()


@pytest.mark.parametrize(("stop", "is_safe"), [(20, False), (-9, False), (1, True), (-(2**31) + 1, True)])
def test_a_backward_slice_that_stops_early_becomes_a_gather(stop, is_safe, b, run, tmp_path):
    """MNN's op would write on past the end of its output."""
    x, bounds = b.plain_input(40), [b.const([each]) for each in (-1, stop, 0, -1)]
    b.op(OpType.StridedSlice, [x, *bounds], t.StridedSliceParam(fromType=1), name="y")
    (values,) = b.sample.values()
    _, left = optimized(b, run, tmp_path, expected={"y": values[-1:stop:-1]})
    assert ("GatherV2" not in left) == is_safe
