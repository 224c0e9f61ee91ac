"""The corners that ONNX's own cases leave out, where MNN's ops differ from ONNX's. onnxruntime is the reference."""

import itertools

import numpy as np
import pytest

import graphopt
from tests.frontends.onnx.models import ints, normal, one_node, parsed, random

HUGE = 2**63 - 1


def some(count, **choices):
    """Seeded combinations of attributes."""
    pick = np.random.default_rng(1)
    return [{name: values[pick.integers(len(values))] for name, values in choices.items()} for _ in range(count)]


PADDINGS = [{"pads": [0, 0, 0, 0]}, {"pads": [1, 1, 1, 1]}, {"pads": [0, 1, 1, 0]}, {"pads": [1, 0, 0, 1]}]
AUTOMATIC = [{"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}]
STRIDES = [[1, 1], [2, 2], [1, 3], [2, 1]]


def cut_to(rank, padding):
    return {name: value[::2] if name == "pads" and rank == 1 else value for name, value in padding.items()}


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_convolutions(op, name):
    for case in some(
        50,
        rank=[1, 2, 2],
        channels=[(3, 5, 1), (4, 4, 4), (4, 8, 4), (6, 4, 2), (1, 1, 1), (16, 16, 1)],
        kernel=[[3, 3], [4, 3], [3, 5]],
        strides=STRIDES,
        dilations=[[1, 1], [1, 1], [2, 2]],
        padding=PADDINGS + AUTOMATIC,
        fed=[False, False, True],
        extra=[0, 1],
    ):
        rank, (inputs, outputs, groups) = case["rank"], case["channels"]
        attributes = {"group": groups, "strides": case["strides"][:rank], **cut_to(rank, case["padding"])}
        if "pads" in attributes:  # onnxruntime has no dilations with auto_pad
            attributes["dilations"] = case["dilations"][:rank]
            if name == "ConvTranspose":
                attributes["output_padding"] = [min(case["extra"], stride - 1) for stride in attributes["strides"]]
        first, second = (outputs, inputs) if name == "Conv" else (inputs, outputs)
        w, bias = normal(first, second // groups, *case["kernel"][:rank]) / 4, normal(outputs)
        samples = [{"x": normal(batch, inputs, *size[:rank])} for batch, size in ((1, (9, 12)), (2, (14, 11)))]
        if case["fed"]:
            op(name, ["x", "w", "b"], *({**sample, "w": w, "b": bias} for sample in samples), **attributes)
        else:
            op(name, ["x", w, bias if case["extra"] else None], *samples, **attributes)


@pytest.mark.parametrize("name", ["MaxPool", "AveragePool"])
def test_pools(op, name):
    choices = {
        "rank": [1, 2, 2],
        "kernel": [[2, 2], [3, 3], [3, 4]],
        "strides": STRIDES,
        "padding": PADDINGS + AUTOMATIC,
    }
    for case in some(70, **choices, ceil=[0, 1], counted=[0, 1]):
        rank = case["rank"]
        attributes = {"kernel_shape": case["kernel"][:rank], "strides": case["strides"][:rank]}
        attributes |= cut_to(rank, case["padding"])
        if "pads" in attributes:
            attributes["ceil_mode"] = case["ceil"]
        elif case["strides"][1] > case["kernel"][1]:
            continue  # onnxruntime then pads by a negative amount
        if name == "AveragePool":
            attributes["count_include_pad"] = case["counted"]
        op(name, ["x"], *(normal(2, 3, *size[:rank]) - 2 for size in ((7, 8), (10, 5), (5, 6))), **attributes)


@pytest.mark.parametrize("step", [1, 2, 3, -1, -2])
def test_slices(op, agrees, step):
    samples = [normal(2, size, 3, 2, 2) for size in (5, 1, 9)]
    bounds = [(start, stop) for start in (0, 1, 7, -1, -7, HUGE, -HUGE) for stop in (0, 1, 6, -1, -7, HUGE, -HUGE)]
    # onnxruntime takes a backward slice that stops at the largest integer to mean "all".
    bounds = [(start, stop) for start, stop in bounds if step > 0 or stop != HUGE]
    for start, stop in bounds[:: 1 if step == 1 else 2]:
        op("Slice", ["x", ints(start), ints(stop), ints(1), ints(step)], *samples)
    narrow = [np.clip(pair, -(2**31), 2**31 - 1) for pair in bounds]
    fed = [{"x": samples[0], "a": pair[:1], "b": pair[1:], "s": ints(step)} for pair in narrow]
    agrees(one_node("Slice", ["x", "a", "b", ints(1), "s"], fed), *fed)
    agrees(one_node("Slice", ["x", "a", "b", ints(1), ints(step)], fed), *fed)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pads(op, agrees, mode):
    samples = [normal(3, 4, 3, 4, 5), normal(4, 3, 4, 3, 4)]
    amounts = [random.integers(low, 3, 10) for low in (0, 0, 0)] + [
        ints(0, 0, 0, 0, 0, 0, 0, 0, 0, 2),
        np.zeros(10, int),
    ]
    amounts += [ints(0, -1, 0, 1, 0, 0, 1, -1, 0, 0)] if mode != "wrap" else []
    for pads in amounts:
        op("Pad", ["x", pads, np.array(1.5, "float32")], *samples, mode=mode)
    fed = [{"x": x, "pads": pads} for x in samples for pads in amounts]
    agrees(one_node("Pad", ["x", "pads"], fed, mode=mode), *fed)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_resizing(op, agrees, mode, coordinates):
    samples = [normal(1, 3, 5, 6), normal(2, 3, 7, 4)]
    for rounding in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")[: 4 if mode == "nearest" else 1]:
        attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
        for scales in [(2, 2), (3, 1), (1, 4), (1.5, 0.6), (0.5, 2.5)][: 3 if coordinates == "align_corners" else 5]:
            op("Resize", ["x", None, np.array([1, 1, *scales], "float32")], *samples, **attributes)
        for sizes in [(10, 12), (9, 1), (3, 13)]:
            op("Resize", ["x", None, None, ints(*sizes)], *samples, axes=[2, 3], **attributes)


def test_sampling_on_a_grid(op):
    samples = [{"x": normal(n, c, 5, 7), "grid": normal(n, 4 * n, 3, 2)} for n, c in ((1, 3), (2, 17))]
    for padding, corners in itertools.product(("zeros", "border"), (0, 1)):
        op("GridSample", ["x", "grid"], *samples, padding_mode=padding, align_corners=corners)


def test_a_resize_to_the_size_of_another_tensor_uses_mnns_own_op(agrees):
    model = parsed("""(float[N,C,H,W] x, float[N,C,P,Q] like) => (float[] y) {
        a = Shape<end=2>(x)   b = Shape<start=2>(like)   sizes = Concat<axis=0>(a, b)
        y = Resize<mode="linear">(x, , , sizes) }""")
    agrees(model, *({"x": normal(n, 3, 4, 5), "like": normal(n, 3, 7 * n, 9)} for n in (1, 2)))
    assert graphopt.from_onnx(model).inspect().op_counts["Interp"] == 1


@pytest.mark.parametrize("name", ["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"])
def test_comparisons_broadcast_and_know_nan(op, name):
    def values(*shape):
        return random.choice(np.array([-2, -1, 0, 1, np.nan], "float32"), shape)

    shapes = [((9, 1), (1, 11)), ((1, 1), (9, 11)), ((9, 11), (9, 11)), ((9, 11), (1, 1)), ((9, 11), (9, 1))]
    op(name, ["a", "b"], *({"a": values(*a), "b": values(*b)} for a, b in shapes))


def test_where_broadcasts_each_operand(op):
    shapes = [(4, 5), (1, 5), (4, 1), (1, 1)]
    samples = [
        {"c": normal(*c) > 0, "a": normal(*a), "b": normal(*b)} for c, a, b in itertools.product(shapes, repeat=3)
    ]
    op("Where", ["c", "a", "b"], *samples)
    for sample in samples[:4]:
        op("Where", ["c", "a", "b"], sample)


@pytest.mark.parametrize("name", ["Mul", "Max", "Min", "Add", "Div", "Mod"])
def test_integers_beyond_the_precision_of_floats(op, name):
    a = random.integers(2**24, 2**26, 23) * random.choice([-1, 1], 23)
    b = a + random.integers(-2, 3, 23) if name in ("Max", "Min") else random.choice([-31, -3, 7, 29], 23)
    if name == "Mul":  # as an output, a product of int64 inputs is refused
        a, b = a.astype("int32"), b.astype("int32")
    op(name, ["a", "b"], {"a": a, "b": b})
    op(name, ["x", b], a)
    if name != "Mul":  # which passes 32 bits for any usual id, and is refused
        op(name, [a, "x"], b)


@pytest.mark.parametrize("name", ["Abs", "Neg", "ArgMax", "ArgMin", "ReduceMax", "ReduceMin", "ReduceSum", "Relu"])
@pytest.mark.parametrize("sign", [1, -1])
def test_large_integers_on_their_own(op, name, sign):
    op(name, ["x"], (sign * (2**25 + random.permutation(21))).astype("int32"))


@pytest.mark.parametrize(
    "name", ["Exp", "Sigmoid", "Tanh", "Softplus", "Erf", "Sin", "Cos", "Round", "Elu", "HardSwish"]
)
def test_functions_far_from_zero(op, name):
    op(name, ["x"], np.array([-1e4, -200, -88, -20, -2.5, -1e-6, 0, 0.5, 1.5, 20, 88, 200, 1e4] * 2, "float32"))


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [1, 4, 30])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_top_k_puts_the_lower_index_first(op, largest, k, dtype):
    samples = [random.integers(-3, 3, shape).astype(dtype) for shape in ((2, 30, 3), (1, 77, 2))]
    op("TopK", ["x", ints(k)], *samples, outputs=2, axis=1, largest=largest)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_running_sums(op, dtype):
    samples = [(normal(*shape) * 9).astype(dtype) for shape in ((2, 5, 3), (3, 1, 1), (1, 2, 9))]
    for axis, exclusive, reverse in itertools.product((0, 1, -1), (0, 1), (0, 1)):
        op("CumSum", ["x", np.array(axis)], *samples, exclusive=exclusive, reverse=reverse)


def test_gathering(op):
    shapes = [(4, 5, 6), (3, 7, 4)]
    for axis, index_shape in itertools.product((0, 1, -1, -3), ((), (1,), (2, 3))):
        op("Gather", ["x", random.integers(-3, 3, index_shape)], *(normal(*shape) for shape in shapes), axis=axis)
        op(
            "Gather",
            ["x", "i"],
            *({"x": normal(*s), "i": random.integers(-3, 3, index_shape)} for s in shapes),
            axis=axis,
        )
    for shapes in ([(4, 5, 6), (3, 7, 4)], [(3, 4, 1100), (4, 5, 1100)]):
        for axis in (0, 1, -1):
            samples = [{"x": normal(*s), "i": random.integers(-3, 3, (s[0] - 1, 2, 3))} for s in shapes]
            op("GatherElements", ["x", "i"], *samples, axis=axis)
        for batch, width in ((0, 1), (0, 2), (0, 3), (1, 1), (1, 2)):
            samples = [{"x": normal(*s), "i": random.integers(-3, 3, (s[0], 2, width))} for s in shapes]
            op("GatherND", ["x", "i"], *samples, batch_dims=batch)


def test_gathering_beyond_the_precision_of_floats(agrees):
    model = parsed("""(int64[N,3,1] i) => (float[] y) {
        shape = Constant<value_ints=[113,3,50257]>()   row = Constant<value_floats=[0.0]>()
        zero = Constant<value_int=0>()   one = Constant<value_int=1>()   count = Constant<value_int=50257>()
        at = Range(zero, count, one)   columns = Cast<to=1>(at)   x = Expand(columns, shape)
        picked = GatherElements<axis=2>(x, i)   y = Cast<to=7>(picked) }""")
    model.graph.output[0].type.tensor_type.elem_type = 7
    agrees(model, {"i": random.integers(0, 50257, (113, 3, 1))})


@pytest.mark.parametrize("reduction", ["none", "add", "mul"])
def test_scattering(op, reduction):
    for leading, width in itertools.product(((), (2,), (1, 2), (2, 1, 1)), (1, 2, 3)):
        samples = []
        for shape in ((4, 5, 6), (3, 7, 4)):
            rows = np.stack([np.full(width, row) for row in (-1, 0)])[: int(np.prod(leading))]
            samples.append(
                {"x": normal(*shape), "i": rows.reshape(*leading, width), "u": normal(*leading, *shape[width:])}
            )
        op("ScatterND", ["x", "i", "u"], *samples, reduction=reduction)
    samples = [{"x": normal(n, 5), "i": np.tile(ints(-1, 0, 2), (n - 1, 1)), "u": normal(n - 1, 3)} for n in (3, 5)]
    op("ScatterElements", ["x", "i", "u"], *samples, axis=1, reduction=reduction)


def test_tensors_that_are_sometimes_empty(agrees):
    masked = parsed("""(float[N,M] x) => (float[] y, int64[] rows) {
        zero = Constant<value_float=0.0>()   mask = Greater(x, zero)   found = NonZero(mask)   rows = Transpose(found)
        picked = GatherND(x, rows)   doubled = Add(picked, picked)   y = ScatterND(x, rows, doubled) }""")
    agrees(masked, *({"x": x} for x in (normal(3, 4), -np.abs(normal(3, 4)), normal(5, 2))))
    cache = parsed("(float[1,P,4] past, float[1,N,4] x) => (float[] y) { y = Concat<axis=1>(past, x) }")
    agrees(cache, *({"past": normal(1, past, 4), "x": normal(1, 2, 4)} for past in (0, 3, 0)))


@pytest.mark.parametrize(("name", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_recurrent_layers(op, name, gates, direction):
    sides, hidden, states = 1 + (direction == "bidirectional"), 5, 1 + (name == "LSTM")
    weights = [normal(sides, gates * hidden, 6) / 2, normal(sides, gates * hidden, hidden) / 2]
    bias, sizes = normal(sides, 2 * gates * hidden), ((4, 3), (1, 1), (7, 2))
    for variant in [{"linear_before_reset": 0}, {"linear_before_reset": 1}] if name == "GRU" else [{}]:
        attributes = {"hidden_size": hidden, "direction": direction, "outputs": 1 + states, **variant}
        op(name, ["x", *weights], *(normal(*size, 6) for size in sizes), **attributes)
        names = ["h", "c"][:states]
        samples = [{"x": normal(*size, 6), **{n: normal(sides, size[1], hidden) for n in names}} for size in sizes]
        op(name, ["x", *weights, bias, None, *names], *samples, **attributes)


def test_matrix_products(op):
    for shapes in ([(5,)], [(3, 5), (1, 5)], [(2, 3, 5), (4, 1, 5)], [(2, 3, 1, 5), (2, 4, 1, 5)]):
        for weights in (normal(5, 7), normal(5), normal(2, 1, 1, 5, 3)):
            op("MatMul", ["x", weights], *(normal(*shape) for shape in shapes))
    pairs = [((2, 1, 3, 5), (4, 5, 2)), ((1, 3, 1, 6), (1, 6, 1)), ((3, 2, 4, 1), (2, 1, 9))]
    op("MatMul", ["a", "b"], *({"a": normal(*a), "b": normal(*b)} for a, b in pairs))
    op("MatMul", [normal(3, 5), "x"], normal(2, 5, 4), normal(1, 5, 1))


@pytest.mark.parametrize(
    "equation",
    ["bij,bjk->bik", "bhqd,bhkd->bhqk", "ij,k->kij", "...ij,...j", "abc->ca", "ij,ij->", "ab,bc,cd->da", "ij,jk->k"],
)
def test_einsum(op, equation):
    def sample(base):
        terms = equation.partition("->")[0].replace("...", "yz").split(",")
        return {f"x{at}": normal(*(base + ord(letter) % 3 for letter in term)) for at, term in enumerate(terms)}

    op("Einsum", list(sample(1)), sample(2), sample(1), equation=equation)


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_as_each_opset_has_it(op, name, opset):
    for axis in (0, 1, 2, -1):
        op(name, ["x"], normal(2, 9, 3, 4) * 30, normal(1, 3, 17, 1), axis=axis, opset=opset)


def test_normalizations(op):
    for shapes in ([(2, 6, 5), (1, 6, 9)], [(2, 6, 3, 4), (3, 6, 2, 7)]):
        samples = [normal(*shape) + 3 for shape in shapes]
        op("InstanceNormalization", ["x", normal(6), normal(6)], *samples)
        op("GroupNormalization", ["x", normal(6), normal(6)], *samples, num_groups=2)
        op("BatchNormalization", ["x", normal(6), normal(6), normal(6), np.exp(normal(6))], *samples)
        op("PRelu", ["x", normal(6, *[1] * (len(shapes[0]) - 2))], *samples)
    op("LayerNormalization", ["x", normal(3, 5)], normal(2, 3, 5), normal(1, 3, 5), axis=1)


def test_splitting_and_moving_blocks(op):
    op("Split", ["x"], normal(2, 8), normal(3, 9), outputs=3, axis=-1, num_outputs=3)
    op("Split", ["x", ints(2, 0, 3)], normal(2, 5), outputs=3, axis=1)
    for mode in ("DCR", "CRD"):
        op("DepthToSpace", ["x"], normal(1, 8, 2, 3), normal(2, 12, 4, 1), blocksize=2, mode=mode, opset=11)
    op("SpaceToDepth", ["x"], normal(1, 3, 2, 4), normal(2, 2, 6, 2), blocksize=2)
    op("Tile", ["x", ints(2, 1, 3, 1, 2)], normal(2, 3, 1, 2, 2), normal(1, 2, 2, 3, 1))


def test_branches_see_outer_tensors_and_nest(agrees):
    model = parsed(
        """(float[N,4] x, bool first, bool second) => (float[] y, float[] z) {
        doubled = Add(x, x)
        y, z = If(first) <
            then_branch = a () => (float[] p, float[] q) {
                p = If(second) <
                    then_branch = c () => (float[] r) { r = MatMul(doubled, w) },
                    else_branch = d () => (float[] s) { s = Identity(x) }>
                q = Identity(p) },
            else_branch = b () => (float[] u, float[] v) { u = Identity(w)   v = Constant<value_floats=[1.0, 2.0]>() }>
        }""",
        w=normal(4, 4),
    )
    flags = [(True, True), (True, False), (False, True), (True, True)]
    agrees(
        model, *({"x": normal(n, 4), "first": np.array(a), "second": np.array(b)} for n, (a, b) in enumerate(flags, 1))
    )


def test_functions_of_the_model_are_inlined(agrees):
    function = (
        '<domain: "own", opset_import: ["": 21]> Leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }'
    )
    agrees(parsed("(float[5] x) => (float[5] y) { y = own.Leak<slope=0.5>(x) }", functions=function), {"x": normal(5)})
