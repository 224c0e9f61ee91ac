"""Small models that, between them, hold each op that joins an int8 region and each kind that must be fenced off."""

import numpy as np

from tests.frontends.onnx.models import ints, parsed

_SHAPE = 2, 8, 9, 7


def _model(nodes, outputs="y", **constants):
    random = np.random.default_rng(0)
    shapes = {"w": (8, 8, 3, 3), "p": (8, 8, 1, 1), "q": (8, 8, 1, 1), "wide": (8, 16, 1, 1), "half": (8, 4, 1, 1)}
    weights = {name: random.standard_normal(shape) / np.prod(shape[1:]) ** 0.5 for name, shape in shapes.items()}
    weights |= {"d": random.standard_normal((8, 1, 3, 3)) / 3, "bias": random.standard_normal(8) / 3}
    weights |= {"m": random.standard_normal((7, 7)) / 3, "fc": random.standard_normal((8, 10)) / 3}
    weights["dead"] = weights["d"] * (np.arange(8) > 1).reshape(8, 1, 1, 1) + 1e-12
    numbers = {name: np.float32(values) for name, values in (weights | {"zero": 0, "six": 6, "four": 4}).items()}
    ports = ", ".join(f"{'int64' if name == 'at' else 'float'}[] {name}" for name in outputs.split())
    stem = "a = Conv<pads=[1,1,1,1]>(x, w, bias)"
    return parsed(f"(float[n,8,h,7] x) => ({ports}) {{ {stem} {nodes} }}", **numbers, **constants)


_DEPTHWISE = "Conv<group=8, pads=[1,1,1,1]>"
MODELS = {
    "residual": _model("r = Relu(a) b = Conv(r, p) s = Add(b, r) t = Relu(s) y = Conv(t, q)"),
    "arithmetic": _model("b = Conv(x, p) s = Sub(a, b) c = Conv(x, q) t = Mul(s, c) y = Conv(t, q)"),
    "depthwise": _model(f"g = Mul(a, four) r = Clip(g, zero, six) b = {_DEPTHWISE}(r, d, bias) y = Conv(b, p)"),
    "dead channels": _model(f"b = {_DEPTHWISE}(a, dead, bias) y = Conv(b, p)"),
    "maximum": _model("r = Relu(a) b = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(r) y = Conv(b, p)"),
    "head": _model("r = Relu(a) g = GlobalAveragePool(r) f = Flatten(g) y = MatMul(f, fc)"),
    "ends in a mean": _model("y = GlobalAveragePool(a)"),
    "concat": _model("r = Relu(a) b = Conv(x, p) c = Concat<axis=1>(r, b) y = Conv(c, wide)"),
    "concat of a float": _model("b = Sin(x) c = Concat<axis=1>(a, b) y = Conv(c, wide)"),
    "split": _model("l, r = Split<axis=1, num_outputs=2>(a) y = Conv(l, half) z = Exp(r)", "y z"),
    "slice of a float": _model(
        "s = Slice(x, start, to, one) y = Conv(s, half) z = Neg(a)", "y z", to=ints(4), one=ints(1), start=ints(0)
    ),
    "nearest": _model("b = Resize(a, , twice) y = Conv(b, p)", twice=np.float32([1, 1, 2, 2])),
    "linear": _model('b = Resize<mode="linear">(a, , twice) y = Conv(b, p)', twice=np.float32([1, 1, 2, 2])),
    "tables": _model(
        "h = HardSwish(a) b = Conv(h, p) s = Sigmoid(b) g = Mul(s, b) c = Conv(g, q) t = Tanh(c) y = Conv(t, p)"
    ),
    "sigmoid": _model("s = Sigmoid(a) y = Conv(s, p)"),
    "gate": _model("g = GlobalAveragePool(a) b = Conv(g, p) s = Sigmoid(b) t = Mul(a, s) y = Conv(t, q)"),
    "leaky": _model("r = LeakyRelu(a) b = Conv(r, p) c = Abs(b) y = Conv(c, q)"),
    "slopes": _model(
        "r = PRelu(a, slopes) b = Conv(r, p) y = LeakyRelu<alpha=0.2>(b) z = Conv(y, q)",
        "y z",
        slopes=np.linspace(-0.5, 1, 8, dtype="float32").reshape(8, 1, 1),
    ),
    "ten outputs of an even number of pixels": _model(
        "r = Reshape(a, even) y = Conv(r, ten)",
        even=ints(0, 4, 2, -1),
        ten=np.random.default_rng(1).standard_normal((10, 4, 1, 1), "float32"),
    ),
    "softmax": _model("s = Softmax<axis=1>(a) y = Conv(s, p)"),
    "padding": _model('b = Pad<mode="reflect">(a, pads) y = Conv(b, p)', pads=ints(0, 0, 1, 0, 0, 0, 1, 0)),
    "deconvolution": _model("r = Relu(a) b = ConvTranspose<strides=[2,2]>(r, w) y = Conv(b, p)"),
    "rows": _model(
        "b = MatMul(a, m) s = Add(a, b) n = LayerNormalization(s, g) y = MatMul(n, m)", g=np.ones(7, "float32")
    ),
    "an inner output": _model("r = Relu(a) y = Conv(r, p)", "y r"),
    "a break in the middle": _model("c = Greater(x, zero) at = NonZero(c) y = Conv(a, q)", "y at"),
}


def samples(count, seed, shape=_SHAPE):
    random = np.random.default_rng(seed)
    return [{"x": random.standard_normal(shape).astype("float32")} for _ in range(count)]
