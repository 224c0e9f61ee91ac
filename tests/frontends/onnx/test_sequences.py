"""Sequences, and the variables that a Loop need not carry. onnxruntime is the reference."""

import numpy as np
import pytest

import graphopt
from tests.frontends.onnx.models import ints, normal, parsed, random
from tests.support.mnn import relative_error, run_on

NUMBERS = {name: np.array(value) for name, value in {"zero": 0, "one": 1, "three": 3, "last": -1, "yes": True}.items()}


def model_of(graph, **constants):
    return parsed(graph, **{name: value for name, value in NUMBERS.items() if name in graph}, **constants)


@pytest.mark.parametrize("shape", ["2,7", "n,7", "n,m"])
@pytest.mark.parametrize(
    "cut", ["<axis=1>(x, three)", "<axis=-1>(x, sizes)", "<axis=1>(x)", "<axis=1, keepdims=0>(x)", "<keepdims=0>(x)"]
)
def test_the_parts_of_a_split(agrees, shape, cut):
    graph = f"""(float[{shape}] x, int64 at) => (a, b, count) {{
        s = SplitToSequence{cut} a = SequenceAt(s, last) b = SequenceAt(s, at) count = SequenceLength(s) }}"""
    shapes = {"2,7": [(2, 7)] * 2, "n,7": [(2, 7), (3, 7)], "n,m": [(2, 7), (3, 7 if "sizes" in cut else 5)]}[shape]
    samples = [{"x": normal(*size), "at": np.array(at)} for size, at in zip(shapes, (1, -2), strict=True)]
    agrees(model_of(graph, sizes=ints(1, 4, 2)), *samples)


@pytest.mark.parametrize("join", ["axis=0", "axis=-1", "axis=1, new_axis=1", "axis=-1, new_axis=1"])
def test_lists_are_edited_and_joined(agrees, join):
    graph = f"""(float[n,3] x, int64 at) => (y, z, w) {{
        a = Neg(x) b = Relu(x) s = SequenceConstruct(x, a) t = SequenceInsert(s, b, last) u = Identity(t)
        v = SequenceInsert(u, b) e = SequenceErase(v, zero) y = ConcatFromSequence<{join}>(e) z = SequenceAt(e, at)
        rows = SplitToSequence(x) w = ConcatFromSequence<{join}>(rows) }}"""
    agrees(model_of(graph), *({"x": normal(n, 3), "at": np.array(n - 2)} for n in (3, 1)))


def bags(join="axis=0, new_axis=1", start="SequenceEmpty()", step="ReduceSum(bag, axes)"):
    graph = f"""(int64[n,3] x) => (y, sum, first) {{
        e = Gather(table, x) s = Shape(x) count = Gather(s, zero) none = {start}
        rows, sum = Loop(count, yes, none, nothing) <body = b (int64 i, bool go, seq(float[]) had, float[] so_far)
            => (bool on, seq(float[]) has, float[] more) {{
            on = Identity(go) bag = Gather(e, i) row = {step} has = SequenceInsert(had, row) more = Add(so_far, bag) }}>
        y = ConcatFromSequence<{join}>(rows) first = SequenceAt(rows, zero) }}"""
    return model_of(graph, table=normal(20, 8), axes=ints(0), nothing=normal(3, 8))


@pytest.mark.parametrize("join", ["axis=0", "axis=1", "axis=1, new_axis=1"])
def test_a_loop_builds_one(agrees, join):
    agrees(bags(join), *({"x": random.integers(0, 20, (n, 3))} for n in (4, 1, 2)))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (bags(start="SequenceConstruct(e)"), "must start empty"),
        (bags(step="ConcatFromSequence<axis=0>(had)"), "reads a sequence that it is building"),
        (bags("axis=0", step="NonZero(bag)"), "may differ in shape"),
        (model_of("(float[3] x) => (y) { y = SequenceConstruct(x) }"), "it is a sequence"),
        (model_of("(float[3] x) => (y) { s = SequenceConstruct(x) y = Neg(s) }"), "does not take a sequence"),
        (model_of("(float[3] x) => (y) { s = SequenceConstruct(x) y = SequenceAt(s, one) }"), "out of range"),
    ],
)
def test_what_cannot_be_followed_is_refused(model, reason):
    with pytest.raises(graphopt.UnsupportedError, match=reason):
        graphopt.from_onnx(model)


def test_bags_between_offsets_as_pytorch_exports_them(agrees):
    graph = """(float[n,4] x, int64[m] offsets, int64 count) => (y) {
        none = SequenceEmpty()
        rows = Loop(count, yes, none) <body = b (int64 i, bool go, seq(float[]) had) => (bool on, seq(float[]) has) {
            on = Identity(go) at = Reshape(i, flat) next = Add(at, one) after = Add(at, two)
            start = Slice(offsets, at, next) stop = Slice(offsets, next, after) bag = Slice(x, start, stop)
            row = ReduceSum(bag, axes) has = SequenceInsert(had, row) }>
        y = ConcatFromSequence<axis=0>(rows) }"""
    model = model_of(graph, flat=ints(-1), two=np.array(2), axes=ints(0))
    bounds = ints(0, 2, 2, 5), ints(1, 3)
    agrees(model, *({"x": normal(at[-1], 4), "offsets": at, "count": np.array(at.size - 1)} for at in bounds))


def test_weights_that_pass_through_a_loop_are_quantized(runtime, reference, agrees, tmp_path):
    graph = """(float[1,128] x, int64 n) => (y, same) {
        same, y = Loop(n, yes, w, x) <body = b (int64 i, bool go, float[128,128] v, float[1,128] h)
            => (bool on, float[128,128] v2, float[1,128] h2) {
            on = Identity(go) m = MatMul(h, v) h2 = Tanh(m) v2 = Identity(v) }> }"""
    model, sample = model_of(graph, w=normal(128, 128) * 0.08), {"x": normal(1, 128), "n": np.array(3)}
    agrees(model, sample, sample | {"n": np.array(0)})
    graphopt.convert(model, path := tmp_path / "small.mnn", outputs=["y"], bits=8, plain=True)
    assert path.stat().st_size < 128 * 128 * 1.5
    outputs = run_on(runtime, path, sample | {"n": np.array(3, "int32")})
    assert relative_error(reference(model, sample)["y"], outputs["y"]) < 0.03
