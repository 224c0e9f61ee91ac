"""Small ONNX models that end in all kinds of tail. Each has two layers, which give `z` and `boxes`."""

import numpy as np

from tests.frontends.onnx.models import ints, parsed

SAMPLES = [{"x": x} for x in np.random.default_rng(1).standard_normal((2, 1, 24, 32)).astype("float32")]

DETECTOR = """
    center = Slice(boxes, zero, two, last)  log_size = Slice(boxes, two, four, last)  size = Exp(log_size)
    low = Sub(center, size)  high = Add(center, size)  corners = Concat<axis=-1>(low, high)
    p = Sigmoid(z)  scores = Transpose<perm=[0, 2, 1]>(p)
    kept = NonMaxSuppression(corners, scores, four, half, half)
    column = Gather<axis=1>(kept, two)  rows = Squeeze(column, one)
    y = Gather<axis=1>(corners, rows)
"""


def ending_in(tail, output="float", opset=17):
    random = np.random.default_rng(0)
    weights = {"w": (32, 20), "bias": (20,), "v": (32, 4), "square": (20, 20)}
    weights = {name: (random.standard_normal(shape) / 2).astype("float32") for name, shape in weights.items()}
    weights["v"] /= 8
    numbers = {"zero": ints(0), "one": ints(1), "two": ints(2), "four": ints(4), "last": ints(-1)}
    constants = weights | numbers | {"half": np.float32([0.5]), "image": ints(1, 4, 6, 20)}
    graph = f"""(float[1, 24, 32] x) => ({output} y) {{
        product = MatMul(x, w)  z = Add(product, bias)  boxes = MatMul(x, v)  {tail}
    }}"""
    model = parsed(graph, opset, **constants)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model
