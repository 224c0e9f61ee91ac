"""Each op that is no layer, against LiteRT."""

import itertools

import numpy as np
import pytest

import graphopt
from graphopt.errors import UnsupportedError
from tests.frontends.tflite.models import assert_converts, options
from tests.frontends.tflite.op_cases import FAMILIES, FED, Cases, f32, i32, model_of, normal
from tests.support.mnn import stored_net


@pytest.mark.parametrize(("after_a_layer", "any_batch"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_picture(family, after_a_layer, any_batch, tmp_path):
    assert_converts(model_of(family, after_a_layer=after_a_layer, any_batch=any_batch), tmp_path, FED)


def test_operands_that_are_fed(tmp_path):
    g = Cases()
    x, ids, at = g.input((5, 6), name="x"), g.input((-1,), "int32", name="ids"), g.input((2,), "int32", name="at")
    g.case("EMBEDDING_LOOKUP", [ids, normal(9, 4)])
    g.case("GATHER", [x, ids], options("Gather", axis=1))
    g.case("SLICE", [x, at, [2, -1]])
    g.case("SLICE", [x, [1, 1], at])
    g.case("STRIDED_SLICE", [x, at, [5, 0], [1, -1]], options("StridedSlice", shrinkAxisMask=1))
    g.case("DYNAMIC_UPDATE_SLICE", [x, normal(2, 2), at])
    g.case("TILE", [x, at])
    g.case("FILL", [at, f32(2)])
    g.case("PAD", [x, g.op("PACK", [at, at], options("Pack", valuesCount=2), dtype="int32")])
    g.check(tmp_path, {"x": normal(5, 6), "ids": i32([4, 0, 4]), "at": i32([2, 3])})


def test_a_search_that_finds_nothing(tmp_path):
    g = Cases()
    x = g.input((6,), name="x")
    found = g.op("GATHER_ND", [x, g.op("WHERE", [g.op("GREATER", [x, f32(50)], dtype="bool")], dtype="int64")])
    g.case("SUM", [found, [0]], options("Reducer"))
    g.case("PADV2", [found, [[1, 1]], f32(4)])
    g.check(tmp_path)


def test_exact_multiples_stay_whole(tmp_path):
    g = Cases()
    x = g.input((600,), name="x")
    for kind, divisor in itertools.product(("FLOOR_DIV", "FLOOR_MOD"), (41, 47, -49)):
        g.case(kind, [x, f32(divisor)])
    g.check(tmp_path, {"x": np.arange(-300, 300, dtype=f32)})


def batched_products():
    g = Cases()
    x, y = g.input((2, 3, 4, 4)), g.input((3, 4, 4))
    for other, left, right in itertools.product((y, normal(4, 4), normal(1, 4, 4), normal(2, 1, 4, 4)), *[(0, 1)] * 2):
        g.case("BATCH_MATMUL", [x, other], options("BatchMatMul", adjX=left, adjY=right))
    return g.returns(*g.results)


def spectra():
    g = Cases()
    for shape, lengths in (((3, 1, 16), [1, 16]), ((2, 3, 10), [4, 8]), ((2, 5), [2, 8])):
        spectrum = g.op("RFFT2D", [g.input(shape), lengths], dtype="complex64")
        for kind in ("REAL", "IMAG"):
            g.case(kind, [spectrum])
        g.case("COMPLEX_ABS", [g.op("RESHAPE", [spectrum, [-1, lengths[1] // 2 + 1]], dtype="complex64")])
    return g.returns(*g.results)


@pytest.mark.parametrize("make", [batched_products, spectra])
def test_products_and_spectra(make, tmp_path):
    assert_converts(make(), tmp_path)


def test_a_cast_sees_the_stored_integers(tmp_path):
    g = Cases()
    g.case("CAST", [g.input((4,), "uint8", name="x", scale=0.5, zero=100)])
    g.check(tmp_path, {"x": np.uint8([0, 99, 100, 255])})


def test_what_would_be_wrong_is_refused_all_at_once(tmp_path):
    g = Cases()
    x, ids, axis = g.input((2, 8)), g.input((3,), "int64"), g.input((1,), "int32")
    g.case("MUL", [ids, ids], dtype="int64")
    g.case("ADD", [g.input((3,), "int16")] * 2, dtype="int16")
    g.case("SUM", [x, axis])
    g.case("GATHER", [x, [2]])
    g.case("EXP", [g.op("RFFT2D", [x, [2, 8]], dtype="complex64")])
    g.case("CONCATENATION", [x, x], options("Concatenation", fusedActivationFunction=1))
    with pytest.raises(UnsupportedError) as caught:
        graphopt.convert(g.returns(*g.results), tmp_path / "model.mnn")
    causes = "int64 product", "int16", "'axes' is not constant", "out of range", "complex", "fused activation"
    assert all(cause in reason for cause, reason in zip(causes, caught.value.reasons, strict=True))


def test_ops_between_convolutions_need_no_transpose(tmp_path):
    g, table = Cases(), options("Conv2D", strideW=1, strideH=1)
    x = g.op("CONV_2D", [g.input((1, 6, 6, 4)), normal(8, 3, 3, 4) / 6, normal(8)], table)
    gate = g.op("LOGISTIC", [g.op("MEAN", [x, [1, 2]], options("Reducer", keepDims=True))])
    x = g.op("PRELU", [g.op("MUL", [x, gate]), normal(1, 1, 8)])
    x = g.op("CONCATENATION", [x, g.op("PAD", [x, [[0, 0], [0, 0], [0, 0], [1, 1]]])], options("Concatenation", axis=3))
    x = g.op("SLICE", [x, [0, 1, 1, 2], [1, 4, 4, 8]])
    g.case("CONV_2D", [x, normal(4, 3, 3, 8) / 8, normal(4)], table)
    ops = stored_net(g.check(tmp_path)).oplists
    layers = [at for at, op in enumerate(ops) if op.type.name == "Convolution"]
    assert {"Permute", "Transpose"}.isdisjoint(op.type.name for op in ops[layers[0] : layers[-1]])


@pytest.mark.parametrize("operands", [[f32(0), f32(3)], [f32(0), None, f32(1)]])
def test_a_range_that_lacks_an_operand_is_refused(operands, tmp_path):
    g = Cases()
    g.case("RANGE", operands)
    with pytest.raises(UnsupportedError, match="RANGE"):
        graphopt.convert(g.returns(*g.results), tmp_path / "model.mnn")
