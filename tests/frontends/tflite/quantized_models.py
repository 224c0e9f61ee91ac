"""Small quantized TFLite models, and LiteRT's results in real units."""

import numpy as np

from tests.frontends.tflite.models import Graph, interpreter_of, options, run_litert

SHAPE = 1, 9, 7, 8
_STRIDES = {"strideW": 1, "strideH": 1}


def grid(dtype, low, high):
    limits = np.iinfo(dtype)
    scale = (high - low) / (limits.max - limits.min)
    return {"dtype": dtype, "scale": scale, "zero": limits.min - round(low / scale)}


def signed(dtype, reach):
    """LiteRT's int16 kernels take no zero point."""
    return {"dtype": dtype, "scale": reach / 32767} if dtype == "int16" else grid(dtype, -0.93 * reach, reach)


def layer(g, kind, x, shape, result, seed=0, **fields):
    """With a scale for each channel, or in uint8 with one scale and a zero point. `result` is the output's grid."""
    rng, axis = np.random.default_rng(seed), 3 if kind == "DEPTHWISE_CONV_2D" else 0
    source, channels = g.table.tensors[x].quantization, shape[axis]
    step = (np.prod(shape) / channels) ** -0.5 / 64
    if result.get("dtype") == "uint8":
        scale, weights = step, g.constant(rng.integers(1, 256, shape), "uint8", scale=step, zero=110)
    else:
        scale = step * rng.uniform(0.5, 1.5, channels)
        weights = g.constant(rng.integers(-127, 128, shape), "int8", scale=scale, axis=axis)
    bias = rng.normal(0, 0.3, channels)
    if source:
        unit, wide = scale * source.scale[0], "int64" if result["dtype"] == "int16" else "int32"
        bias = g.constant(np.rint(bias / unit), wide, scale=unit)
    name = {"CONV_2D": "Conv2D", "DEPTHWISE_CONV_2D": "DepthwiseConv2D", "FULLY_CONNECTED": "FullyConnected"}[kind]
    fields |= {} if kind == "FULLY_CONNECTED" else _STRIDES | ({"depthMultiplier": 1} if axis else {})
    return g.op(kind, [x, weights, bias], options(name, **fields), **result)


def mobile_block(dtype):
    """The ReLU6 of its first layer is only in the ends of a grid."""
    g, padding = Graph(), np.array([[0, 0], [1, 1], [1, 1], [0, 0]], "int32")
    x, active = g.input(SHAPE, name="x", **signed(dtype, 4)), grid(dtype.replace("int16", "int8"), 0, 5.9997)
    active = signed(dtype, 6) if dtype == "int16" else active
    y = g.op("PAD", [layer(g, "CONV_2D", x, (16, 1, 1, 8), active), padding], **active)
    y = layer(g, "DEPTHWISE_CONV_2D", y, (1, 3, 3, 16), active, padding=1, fusedActivationFunction=3)
    y = layer(g, "CONV_2D", y, (8, 3, 3, 16), signed(dtype, 7.1), seed=1)
    y = g.op("ADD", [x, y], options("Add"), **signed(dtype, 9.1))
    return g.returns(layer(g, "CONV_2D", y, (10, 1, 1, 8), signed(dtype, 12.1) | {"name": "y"}, seed=2))


def sample_and_result(model, seed=0):
    """The sample as the converted model takes it. Its values are spread over the whole grid."""
    rng, interpreter, stored, sample = np.random.default_rng(seed), interpreter_of(model), {}, {}
    for port in interpreter.get_input_details():
        name, dtype, (scale, zero) = port["name"], port["dtype"], port["quantization"]
        if scale:
            stored[name] = rng.integers(np.iinfo(dtype).min + 1, np.iinfo(dtype).max, port["shape"]).astype(dtype)
        else:
            stored[name] = rng.standard_normal(port["shape"]).astype(dtype)
        is_real = scale and dtype != np.uint8
        sample[name] = (stored[name].astype("float32") - zero) * scale if is_real else stored[name]
    results = run_litert(model, stored)
    for port in interpreter.get_output_details():
        scale, zero = port["quantization"]
        results[port["name"]] = (results[port["name"]].astype("float32") - zero) * (scale or 1)
    return sample, results
