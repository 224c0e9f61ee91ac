"""One small model for each way of holding weights, with where those weights may go."""

from functools import partial

import numpy as np

from graphopt import Payload
from graphopt.mnn import tables as t
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import DataType, OpType
from tests.support.nets import floats, half_weights, make_sparse, packed_weights, raw, raw_int8_weights

MOVABLE = {}  # name -> a function that builds the model
INLINE_ONLY = {}  # name -> that function, and words of the reason


def movable(build):
    MOVABLE[build.__name__] = build


def inline_only(reason):
    return lambda build: INLINE_ONLY.update({build.__name__: (build, reason)})


def convolution(b, kind=OpType.Convolution, **options):
    x = b.input(1, 16, 6, 6)
    return x, b.conv(x, 16, 16, kind=kind, **options)


ENCODINGS = {
    "float": None,
    "packed8": packed_weights,
    "packed4_blocks": partial(packed_weights, bits=4, groups=32),
    "packed3_symmetric": partial(packed_weights, bits=3, asymmetric=False),
    "half_scales": partial(packed_weights, bits=4, half_scales=True),
    "sparse_packed": partial(packed_weights, sparse=True),
    "half": half_weights,
    "raw_int8": raw_int8_weights,
}
for kind in (OpType.Convolution, OpType.ConvolutionDepthwise, OpType.Deconvolution, OpType.DeconvolutionDepthwise):
    for name, encode in ENCODINGS.items():
        if not (name == "packed4_blocks" and "Depthwise" in kind.name):
            MOVABLE[f"{kind.name}_{name}"] = partial(convolution, kind=kind, encode=encode)

MOVABLE["grouped_convolution"] = partial(convolution, group=2)
MOVABLE["no_input_count"] = partial(convolution, inputCount=0)


@movable
def deconvolution_with_an_output_shape(b):
    x, shape = b.input(1, 16, 6, 6), b.const([1, 12, 12, 16])
    b.conv(x, 16, 16, kind=OpType.Deconvolution, hasOutputShape=True, strideX=2, strideY=2, padMode=t.PadMode.SAME)
    b.last.inputIndexes.append(shape)


@movable
def sparse_float(b):
    convolution(b)
    make_sparse(b.last.main)


def calibrated(b, kind=OpType.Convolution, **encoding):
    b.quantized(*convolution(b, kind, encode=partial(packed_weights, asymmetric=False, **encoding)))
    b.last.main.quanParameter.scaleIn = b.last.main.quanParameter.scaleOut = 0.05
    b.last.main.symmetricQuan = t.QuantizedFloatParam()


MOVABLE["calibrated_int8"] = calibrated
MOVABLE["calibrated_int8_depthwise"] = partial(calibrated, kind=OpType.ConvolutionDepthwise)
INLINE_ONLY["calibrated_with_half_scales"] = partial(calibrated, half_scales=True), "float16 scales"


@movable
def old_integer_convolution(b):
    convolution(b, encode=partial(packed_weights, asymmetric=False))
    b.last.main.quanParameter.has_scaleInt = True
    b.last.main.quanParameter.quantScale = 20.0
    b.last.main.quanParameter.aMaxOrBits, b.last.main.quanParameter.aMin = 127, -127


def int8_op(b, kind, fill):
    x = b.op(OpType.FloatToInt8, [b.input(1, 16, 6, 6)], t.QuantizedFloatParam(tensorScale=floats([20.0] * 16)))
    y = b.conv(x, 16, 16, kind=kind, encode=partial(packed_weights, asymmetric=False))
    fill(b, b.last.main)
    b.op(OpType.Int8ToFloat, [y], t.QuantizedFloatParam(tensorScale=floats([0.05] * 16)))


def _idst(b, conv):
    conv.quanParameter.scaleIn = conv.quanParameter.scaleOut = 0.05
    conv.symmetricQuan = t.QuantizedFloatParam()


def _symmetric(b, conv):
    conv.quanParameter = conv.bias = None
    conv.symmetricQuan = t.QuantizedFloatParam(
        weight=Payload.of(b.random.integers(-127, 127, 16 * 16 * 9), "int8"),
        bias=Payload.of(np.arange(16), "int32"),
        scale=floats([0.001] * 16),
    )


MOVABLE["conv_int8"] = partial(int8_op, kind=OpType.ConvInt8, fill=_idst)
MOVABLE["depthwise_conv_int8"] = partial(int8_op, kind=OpType.DepthwiseConvInt8, fill=_idst)
INLINE_ONLY["conv_int8_symmetric"] = partial(int8_op, kind=OpType.ConvInt8, fill=_symmetric), "no external form"


@movable
def float_convolution_with_int8_input_only(b):
    b.quantized(convolution(b)[0])


@inline_only("between int8 tensors")
def float_convolution_between_int8(b):
    b.quantized(*convolution(b))


@inline_only("between int8 tensors")
def float_depthwise_between_int8(b):
    b.quantized(*convolution(b, OpType.ConvolutionDepthwise))


@inline_only("between int8 tensors")
def float_convolution_that_inherits_int8(b):
    x = b.input(1, 16, 6, 6)
    b.quantized(x, b.conv(b.op(OpType.ReLU, [x], t.Relu()), 16, 16))


@inline_only("float16 scales")
def sparse_with_half_scales(b):
    convolution(b, encode=partial(packed_weights, half_scales=True))
    b.last.main.sparseParameter = t.SparseCommon(args=[t.Attribute(key="sparseBlockOC", i=1)])


@inline_only("do not fill their buffer")
def packed_with_slack(b):
    convolution(b, encode=packed_weights)
    b.last.main.quanParameter.buffer = raw(b.last.main.quanParameter.buffer.read() + bytes(7))


@inline_only("from its inputs")
def weights_as_inputs(b):
    x, weights, bias = b.input(1, 16, 6, 6), b.const(b.normal(16, 16, 3, 3)), b.const(b.normal(16))
    b.conv(x, 16, 16)
    b.last.main.weight = None
    b.last.inputIndexes += [weights, bias]


@inline_only("only from the model file")
def dilation(b):
    convolution(b, OpType.ConvolutionDepthwise)
    b.last.type = OpType.Dilation2D


def convolution_3d(b, kind):
    ones = [1, 1, 1]
    common = t.Convolution3DCommon(
        dilates=ones, strides=ones, kernels=[2, 2, 2], pads=[0] * 6, inputCount=4, outputCount=4
    )
    main = t.Convolution3D(common=common, weight=floats(b.normal(128)), bias=floats(b.normal(4)))
    b.op(kind, [b.input(1, 4, 3, 3, 3)], main)


for kind in (OpType.Convolution3D, OpType.ConvTranspose3D):
    INLINE_ONLY[kind.name] = partial(convolution_3d, kind=kind), "only from the model file"


@inline_only("only from the model file")
def prelu(b):
    b.op(OpType.PReLU, [b.input(1, 16, 6, 6)], t.PRelu(slopeCount=16, slope=floats(b.normal(16))))


MOVABLE["scale"] = lambda b: b.scale(b.input(1, 16, 6, 6), 16)
MOVABLE["scale_without_bias"] = lambda b: b.scale(b.input(1, 16, 6, 6), 16, bias=False)
MOVABLE["layer_norm"] = lambda b: b.layer_norm(b.plain_input(2, 5, 16), 16)
MOVABLE["rms_norm"] = lambda b: b.layer_norm(b.plain_input(2, 5, 16), 16, useRMSNorm=True)
MOVABLE["grouped_norm"] = lambda b: b.layer_norm(b.plain_input(2, 4, 8), 16, group=2, axis=[-2, -1])
MOVABLE["norm_of_a_middle_axis"] = lambda b: b.layer_norm(b.plain_input(2, 16, 5), 16, axis=[1])
INLINE_ONLY["norm_without_beta"] = lambda b: b.layer_norm(b.plain_input(2, 5, 16), 16, beta=None), "gamma and beta"


def constant(b, dtype, kind=OpType.Const, data_type=None):
    values = b.normal(40, 40) if "float" in dtype else b.random.integers(0, 100, (40, 40))
    table = b.const(values, dtype, kind)
    b.last.main.dataType = data_type or b.last.main.dataType
    b.binary("ADD", b.plain_input(40, 40), table if "float" in dtype else b.cast(table))


for dtype in ("float32", "float16", "int32", "uint8", "int8"):
    MOVABLE[f"constant_{dtype}"] = partial(constant, dtype=dtype)
MOVABLE["constant_quint8"] = partial(constant, dtype="uint8", data_type=DataType.DT_QUINT8)
MOVABLE["trainable_param"] = partial(constant, dtype="float32", kind=OpType.TrainableParam)


@movable
def constant_bfloat16(b):
    table = b.const(np.zeros((40, 40)), "float16")
    b.last.main.dataType = DataType.DT_BFLOAT16
    b.last.main.uint8s = Payload.of(b.normal(40, 40).view("uint32") >> 16, "uint16")
    b.binary("ADD", b.plain_input(40, 40), b.cast(table))


@inline_only("does not match its shape")
def constant_with_spare_data(b):
    constant(b, "float32")
    b.ops[0].main.float32s = floats(b.normal(2000))


def _body(b, x):
    y = b.convert(b.conv(b.convert(x, Layout.NCHW, Layout.NC4HW4), 32, 32, kernel=1), Layout.NC4HW4, Layout.NCHW)
    return b.layer_norm(b.binary("ADD", y, b.const(b.normal(1, 32, 6, 6), "float16")), 6)


@movable
def subgraphs_of_if(b):
    b.branch(b.plain_input(1, 32, 6, 6), (1, 32, 6, 6), _body, _body)


@movable
def subgraph_of_while(b):
    """An ONNX-style loop: the body takes (step, condition, state) and gives (condition, state)."""

    def body(inner, x):
        one = np.array(1, "int32")
        inner.plain_input(name="step", value=one)
        going = inner.plain_input(name="going", value=one)
        return inner.binary("MUL", going, inner.const(1)), _body(inner, x)

    x = b.plain_input(1, 32, 6, 6)
    b.subgraph("body", body, (1, 32, 6, 6))
    b.subgraphs[0].inputs = [1, 2, 0]
    b.op(OpType.While, [b.const(3), b.const(1), x], t.WhileParam(body_graph="body"))
