"""To a Reshape, a 0 is a copy and a -1 comes to 0 beside one. Neither may spoil a length that really is 0."""

import pytest

from tests.frontends.onnx.models import normal
from tests.frontends.onnx.test_right_or_refused import graph

CASES = {
    "a copied and a left-over length": "w = Mul(t, four) k = Concat<axis=0>(b, w) r = Reshape(x, k)",
    "two reshapes": "f = Reshape(x, rows) u = Unsqueeze(f, one) r = Flatten<axis=2>(u)",
    "a new first axis": "u = Unsqueeze(x, one) r = Flatten<axis=1>(u)",
    "a moved length": "u = Unsqueeze(x, zero) k = Concat<axis=0>(one, b, t, two, two) r = Reshape(u, k)",
    "a length that moves back": "u = Unsqueeze(x, one) v = Relu(u) r = Squeeze(v, one)",
    "flatten": "r = Flatten<axis=1>(x)",
    "flatten later": "r = Flatten<axis=2>(x)",
    "a dense layer": "r = MatMul(x, weights)",
    "heads": "m = MatMul(x, weights) k = Concat<axis=0>(b, t, two, two) r = Reshape(m, k)",
    "allowzero": "k = Concat<axis=0>(t, b, four) r = Reshape<allowzero=1>(x, k)",
    "a norm": "u = Unsqueeze(x, one) v = Unsqueeze(u, one) r = LayerNormalization(v, gain)",
    "softmax": "p = Transpose<perm=[0,2,1]>(x) r = Softmax(p)",
}


@pytest.mark.parametrize("shape", [(0, 3, 4), (3, 0, 4)], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_an_empty_input_keeps_its_other_lengths(agrees, case, shape):
    nodes = f"b = Shape<end=1>(x) t = Shape<start=1, end=2>(x) {CASES[case]} y = Relu(r)"
    constants = {"zero": [0], "one": [1], "two": [2], "four": [4], "rows": [-1, 4], "weights": normal(4, 4)}
    constants["gain"] = normal(4)
    model = graph("float[n,m,4] x", nodes, **constants)
    for _ in range(2):  # optimized, then not
        agrees(model, {"x": normal(2, 3, 4)}, {"x": normal(*shape)})
