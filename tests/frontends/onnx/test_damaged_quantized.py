"""A damaged quantized file gets an error that names the cause."""

import itertools

import numpy as np
import pytest
from onnx import helper

import graphopt
from tests.frontends.onnx.models import normal, parsed

_WEIGHTS = (normal(16, 16) * 30).astype("int8")
_CONSTANTS = {"s": np.array(0.05, "f4"), "z": np.array(3, "i1"), "t": np.array(0.01, "f4"), "o": np.array(0, "i1")}
_PRODUCTS = {
    "pairs": "d = DequantizeLinear(q, s, z) v = DequantizeLinear<axis=1>(w, t, o) m = MatMul(d, v) "
    "r = QuantizeLinear(m, s, z)",
    "operators": "p = QLinearMatMul(q, s, z, w, t, o, s, z) f = Flatten(p) c = Concat<axis=0>(f, f) r = Identity(c)",
}
_DAMAGED_VALUES = [
    *(np.array(number, "f4") for number in (np.inf, np.nan, 3e38, 1e-45, 0, -1)),
    np.array(6e4, "f2"),
    np.array(1e300),
    np.array(2**62),
    np.array(True),
    np.zeros(0, "f4"),
    np.ones(5, "f4"),
    np.ones((2, 3), "i1"),
]


def quantized(form="pairs", **changes):
    nodes = f"q = QuantizeLinear(x, s, z) {_PRODUCTS[form]} y = DequantizeLinear(r, s, z)"
    return parsed(f"(float[3,16] x) => (float[n,16] y) {{ {nodes} }}", **(_CONSTANTS | {"w": _WEIGHTS} | changes))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"z": np.array(np.inf, "f4")}, "zero point 'z' is float32, not an integer"),
        ({"s": np.array(np.nan, "f4")}, "scale 's' is nan"),
        ({"s": np.array(7)}, "scale 's' is int64, not a float"),
        ({"s": np.array(3e38, "f4")}, "overflow float32"),
    ],
)
def test_the_error_names_the_node_and_the_cause(change, cause):
    with pytest.raises(graphopt.FormatError, match=f"QuantizeLinear 'q' is damaged: .*{cause}"):
        graphopt.from_onnx(quantized(**change))


def damaged_models(form):
    for name, value in itertools.product([*_CONSTANTS, "w"], _DAMAGED_VALUES):
        yield quantized(form, **{name: value})
    for number, node in enumerate(quantized(form).graph.node):
        for position, name in itertools.product(range(len(node.input)), ("", "x", "w")):
            (model := quantized(form)).graph.node[number].input[position] = name
            yield model
        for name in ("axis", "block_size", "output_dtype"):
            (model := quantized(form)).graph.node[number].attribute.append(helper.make_attribute(name, 2**40))
            yield model


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("form", _PRODUCTS)
def test_no_damage_gets_a_traceback_or_is_called_our_bug(form):
    refused = 0
    for model in damaged_models(form):
        try:
            graphopt.from_onnx(model)
        except (graphopt.FormatError, graphopt.UnsupportedError):
            refused += 1
    assert refused > 60
