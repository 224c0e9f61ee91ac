"""Which tensors a model is judged by, and what counts as an error in them."""

import math

import numpy as np
import onnx
import pytest

import graphopt
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType
from graphopt.runtime.judge import Judge
from graphopt.runtime.options import default_limit
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.tails import Reading, Tail, in_words, tails_of
from tests.support.mnn import mnnconvert, relative_error
from tests.support.nets import Builder
from tests.support.tails import DETECTOR, SAMPLES, ending_in

random = np.random.default_rng(0)
LOGITS, NOISE = 3 * random.standard_normal((50, 10)), 0.15 * random.standard_normal((50, 10))


def tail_of(*ending):
    return tails_of(graphopt.from_onnx(ending_in(*ending)).net).get("y")


@pytest.mark.parametrize(
    ("ending", "words", "meanings"),
    [
        (["y = Softmax<axis=1>(z)"], "Softmax", {"logits"}),
        (["y = LogSoftmax(z)"], "LogSoftmax", {"logits"}),
        (["e = Exp(z)  s = ReduceSum(e, last)  y = Div(e, s)"], "Softmax", {"exponentials"}),
        (["p = Sigmoid(z)  y = Transpose(p)"], "Sigmoid", {"log-odds"}),
        (["p = Sigmoid(z)  y = Concat<axis=-1>(boxes, p)"], "Sigmoid", {"log-odds", "values"}),
        (["p = Sigmoid(z)  m = Greater(p, half)  y = Cast<to=1>(m)"], "Sigmoid", {"log-odds"}),
        (["y = ArgMax<axis=-1>(z)", "int64"], "ArgMax", {"scores"}),
        (["p = Sigmoid(z)  y = ArgMax<axis=-1>(p)", "int64"], "Sigmoid and ArgMax", {"log-odds", "scores"}),
        (["s, y = TopK(z, four)", "int64"], "TopK", {"scores", "values"}),
        (["p = Softmax(z)  s, y = TopK<axis=1>(p, four)", "int64"], "Softmax and TopK", {"logits"}),
        ([DETECTOR], "Sigmoid and NMS", {"log-odds", "values"}),
    ],
)
def test_tails_are_found(ending, words, meanings):
    tail = tail_of(*ending)
    assert in_words([tail]) == f"the final {words}"
    assert {reading.meaning for reading in tail.readings} == meanings


@pytest.mark.parametrize(
    "ending",
    [
        "p = Softmax<axis=1>(z)  t = Transpose<perm=[0, 2, 1]>(p)  y = MatMul(t, boxes)",
        "m = ReduceMean<axes=[1]>(z)  gate = Sigmoid(m)  y = Mul(z, gate)",
        "m = ReduceMean<axes=[2]>(z)  gate = Sigmoid(m)  y = Mul(x, gate)",
        "p = Sigmoid(z)  y = MatMul(p, square)",
        "y = Selu(z)",
        "y = PRelu(z, bias)",
        "y = Softplus(z)",
        "y = ReduceMax<axes=[1]>(z)",
    ],
)
def test_attention_gates_and_activations_are_no_tails(ending):
    assert tail_of(ending) is None


def test_a_table_behind_a_ranking_has_weights_and_anchors_have_none():
    def tails(table):
        b = Builder()
        best = b.op(OpType.ArgMax, [b.conv(b.input(1, 3, 4, 4), 3, 600)], t.ArgMax(axis=1))
        return tails_of(b.net(b.op(OpType.GatherV2, [b.const(b.normal(*table)), best])))

    assert tails((600, 4)) and not tails((600, 16))


def test_mnns_own_detector_op_is_a_tail():
    b = Builder()
    x = b.input(1, 3, 4, 4)
    boxes, scores = b.conv(x, 3, 4, name="boxes"), b.unary("SIGMOID", b.conv(x, 3, 2, name="z"))
    tails = tails_of(b.net(*b.op(OpType.DetectionPostProcess, [boxes, scores, b.const(b.normal(4, 4))], outputs=4)))
    assert [set(tail.readings) for tail in tails.values()] == [{("boxes", "values", -1), ("z", "log-odds", -1)}] * 4


def test_a_sigmoid_in_both_branches_is_undone():
    def meanings(other):
        def ending(function):
            return lambda inner, x: inner.unary(function, inner.layer_norm(x, 4))

        b = Builder()
        net = b.net(b.branch(b.plain_input(1, 4), (1, 4), ending("SIGMOID"), ending(other)))
        return [reading.meaning for tail in tails_of(net).values() for reading in tail.readings]

    assert meanings("SIGMOID") == ["probabilities"] and meanings("TANH") == []


@pytest.mark.parametrize("converter", ["ours", "MNNConvert"])
def test_each_layer_of_a_detector_is_measured(converter, run, tmp_path):
    def converted(name, spoiled=None):
        model = ending_in(DETECTOR)
        for tensor in model.graph.initializer:
            if tensor.name == spoiled:
                tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * 1.3, spoiled))
        onnx.save(model, tmp_path / "m.onnx")
        if converter == "ours":
            graphopt.convert(tmp_path / "m.onnx", tmp_path / name)
        else:
            mnnconvert(tmp_path / "m.onnx", "--MNNModel", tmp_path / name)
        return tmp_path / name

    judge = Judge.of(Runnable.of(original := converted("original.mnn")))
    expected = run(original, SAMPLES[0], outputs=judge.outputs)
    for weights in ("w", "v"):
        found = run(converted(f"{weights}.mnn", weights), SAMPLES[0], outputs=judge.outputs)
        assert judge.score([(expected, found)]).error == pytest.approx(0.3, abs=0.02)


def error(meaning, a, b, metric="l2"):
    tails = {} if meaning == "output" else {"y": Tail(("Softmax",), (Reading("z", meaning),))}
    runs = [tuple({"y": np.float32(side), "z": np.float32(side)} for side in (a, b))]
    return Judge(metric, "the model", {"y": "MatMul"}, tails).score(runs).error


@pytest.mark.parametrize("meaning", ["logits", "scores"])
def test_a_common_shift_neither_hides_nor_fakes_an_error(meaning):
    plain = relative_error(*(x - x.mean(-1, keepdims=True) for x in (LOGITS, LOGITS + NOISE)))
    assert error(meaning, LOGITS + 500, LOGITS + NOISE + 500) == pytest.approx(plain, rel=0.01)
    assert error(meaning, LOGITS, LOGITS + 20 * NOISE[:, :1]) < 1e-6


@pytest.mark.parametrize("meaning", ["logits", "scores", "log-odds", "values"])
@pytest.mark.parametrize("mask", [-1e4, -3e38, -math.inf])
def test_masks_neither_hide_nor_fake_an_error(meaning, mask):
    def masked(x, value):
        return np.concatenate([x, np.full((len(x), 3), value)], -1)

    plain = error(meaning, LOGITS, LOGITS + NOISE)
    assert error(meaning, masked(LOGITS, mask), masked(LOGITS + NOISE, -1e4)) == pytest.approx(plain, rel=0.01)
    assert error(meaning, masked(LOGITS, mask), masked(LOGITS, 0)) > 0.9


def test_a_saturated_background_does_not_hide_a_lost_object():
    found = np.full(10_000, -20.0)
    found[:3] = 3
    lost = np.where(found > 0, -3, found)
    assert relative_error(found, lost) < 0.01 < 0.4 < error("log-odds", found, lost)
    pairs = [np.stack([-x / 2, x / 2], -1) for x in (found, lost)]
    assert error("logits", *pairs) == pytest.approx(error("log-odds", found, lost))


def test_scores_near_zero_and_logits_near_zero_fake_no_error():
    assert error("log-odds", np.full(100, -12.0), np.full(100, -11.4)) == pytest.approx(0.05, rel=0.01)
    assert error("log-odds", [0.01], [0.03]) == pytest.approx(0.02)
    assert error("probabilities", [0.001], [0.0013]) == pytest.approx(0.038, abs=0.001)


@pytest.mark.parametrize("meaning", ["output", "logits", "log-odds"])
def test_nan_and_other_shapes_are_an_infinite_error(meaning):
    broken = np.where(LOGITS > 5, np.nan, LOGITS)
    assert error(meaning, LOGITS, broken) == error(meaning, LOGITS, LOGITS[1:]) == math.inf


def test_cosine_and_top1():
    a, b = LOGITS.ravel(), (LOGITS + 4 * NOISE).ravel()
    cosine = a @ b / np.linalg.norm(a) / np.linalg.norm(b)
    assert error("output", a, b, "cosine") == pytest.approx(1 - cosine, rel=1e-4)
    assert default_limit("cosine", relative_error(a, b)) == pytest.approx(1 - cosine, rel=0.1)
    changed = np.mean(LOGITS.argmax(-1) != (LOGITS + 4 * NOISE).argmax(-1))
    assert 0 < changed == error("output", LOGITS, LOGITS + 4 * NOISE, "top1")
    assert changed == error("logits", LOGITS, LOGITS + 4 * NOISE, "top1")


def test_top1_needs_classes():
    with pytest.raises(graphopt.OptionError, match=r"top1 needs scores for classes.*'y'"):
        error("output", np.ones((1, 3, 8, 8)), np.ones((1, 3, 8, 8)), "top1")


@pytest.mark.parametrize("result", [None, "0.1", -1, math.nan, np.ones(2)])
def test_a_function_must_return_an_error(result):
    with pytest.raises(graphopt.OptionError, match="must return one number"):
        error("output", LOGITS, LOGITS, lambda a, b: result)


def test_a_function_gets_the_real_outputs_and_its_exception_is_the_cause():
    with pytest.raises(graphopt.OptionError, match="raised KeyError") as failure:
        error("logits", LOGITS, LOGITS, lambda a, b: a["z"])
    assert isinstance(failure.value.__cause__, KeyError)
    assert error("logits", LOGITS, LOGITS + 2, lambda a, b: (b["y"] - a["y"]).mean()) == pytest.approx(2)
