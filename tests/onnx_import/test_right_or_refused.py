"""Graphs whose meaning MNN's plain ops miss. Each comes out as in onnxruntime, or is refused by name."""

import numpy as np
import pytest
from onnx import helper

import graphopt
from tests.onnx_import.models import normal, parsed
from tests.support.mnn import relative_error, run_on


def graph(inputs, nodes, outputs="y", **constants):
    model = parsed(f"({inputs}) => (float[] y) {{ {nodes} }}", **{k: np.asarray(v) for k, v in constants.items()})
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    del model.graph.output[:]
    for name in outputs.split():
        model.graph.output.add(name=name)
    return model


@pytest.mark.parametrize("call", ["Share", "Share<along=1>", "Outer", "Outer<passed=1>", "Own"])
def test_the_default_attributes_of_a_function(runtime, tmp_path, call):
    head = '<domain: "own", opset_import: ["": 21, "own": 1]>'
    functions = (
        f"{head} Share <along: int = 0> (a) => (b) {{ b = Softmax<axis: int = @along>(a) }} "
        f"{head} Outer <passed> (a) => (b) {{ b = own.Share<along: int = @passed>(a) }} "
        f"{head} Own <passed: int = 1> (a) => (b) {{ b = own.Share<along: int = @passed>(a) }}"
    )
    model = parsed(f"(float[2,3,4] x) => (float[2,3,4] y) {{ y = own.{call}(x) }}", functions=functions)
    graphopt.convert(model, tmp_path / "m.mnn")
    x, axis = normal(2, 3, 4), int(call not in ("Share", "Outer"))
    expected = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    assert relative_error(expected, run_on(runtime, tmp_path / "m.mnn", {"x": x})["y"]) < 1e-3


@pytest.mark.parametrize(
    "node",
    ["RandomNormalLike(x)", "RandomUniformLike(x)", "RandomNormal<shape=[2]>()", "Bernoulli(x)", "Multinomial(x)"],
)
def test_noise_is_refused(node):
    with pytest.raises(graphopt.UnsupportedError, match=r"'y'.*same numbers on every call"):
        graphopt.from_onnx(graph("float[2,3] x", f"y = {node}"))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("node", ["QLinearAdd(q, s, z, q, s, z, s)", "QLinearMul(q, s, z, q, s, z, s)"])
def test_a_result_without_a_zero_point_has_the_type_of_its_operands(reference, runtime, tmp_path, node, dtype):
    nodes = f"q = QuantizeLinear(x, s, z) r = com.microsoft.{node} y = DequantizeLinear(r, s, z)"
    model, sample = graph("float[3,8] x", nodes, s=np.float32(0.05), z=np.zeros((), dtype)), {"x": normal(3, 8)}
    graphopt.convert(model, tmp_path / "m.mnn")
    assert relative_error(reference(model, sample)["y"], run_on(runtime, tmp_path / "m.mnn", sample)["y"]) < 0.06
