"""The tables and enums of the .mnn format.

Generated from schema/*.fbs by `python schema/generate.py`. Do not edit.
"""

from __future__ import annotations

import builtins

from graphopt.storage.payload import Payload
from graphopt.wire.flatbuf.table import Field, Kind, OpenEnum, Table


class BinaryOpOperation(OpenEnum):
    """What a BinaryOp computes."""

    ADD = 0
    SUB = 1
    MUL = 2
    DIV = 3
    MAX_TEMP = 4
    MIN_TEMP = 5
    POW = 6
    REALDIV = 7
    MINIMUM = 8
    MAXIMUM = 9
    GREATER = 10
    GREATER_EQUAL = 11
    LESS = 12
    FLOORDIV = 13
    SquaredDifference = 14
    EQUAL = 15
    LESS_EQUAL = 16
    FLOORMOD = 17
    MOD = 19
    ATAN2 = 20
    LOGICALOR = 21
    NOTEQUAL = 22
    BITWISE_AND = 23
    BITWISE_OR = 24
    BITWISE_XOR = 25
    LOGICALXOR = 26
    LEFTSHIFT = 27
    RIGHTSHIFT = 28
    MUL_SILU = 29


class UnaryOpOperation(OpenEnum):
    """What a UnaryOp computes. GELU is the tanh form, GELU_STANDARD the erf form."""

    ABS = 0
    NEG = 1
    FLOOR = 2
    CEIL = 3
    SQUARE = 4
    SQRT = 5
    RSQRT = 6
    EXP = 7
    LOG = 8
    SIN = 9
    COS = 10
    TAN = 11
    ASIN = 12
    ACOS = 13
    ATAN = 14
    RECIPROCAL = 15
    LOG1P = 16
    BNLL = 17
    ACOSH = 18
    SINH = 19
    ASINH = 20
    ATANH = 21
    SIGN = 22
    ROUND = 23
    COSH = 24
    ERF = 25
    ERFC = 26
    ERFINV = 27
    EXPM1 = 28
    SIGMOID = 29
    TANH = 30
    HARDSWISH = 31
    GELU = 32
    GELU_STANDARD = 33
    SILU = 34


class EltwiseType(OpenEnum):
    """What an Eltwise op computes."""

    PROD = 0
    SUM = 1
    MAXIMUM = 2
    SUB = 3


class ReductionType(OpenEnum):
    """What a Reduction computes."""

    SUM = 0
    ASUM = 1
    SUMSQ = 2
    MEAN = 3
    MAXIMUM = 4
    MINIMUM = 5
    PROD = 6
    ANY = 7
    ALL = 8


class PadMode(OpenEnum):
    """How a convolution pads. CAFFE takes the explicit amounts."""

    CAFFE = 0
    VALID = 1
    SAME = 2


class ScaleStorageType(OpenEnum):
    """Which of `alpha` and `alphaFp16` holds the scales."""

    FP32 = 0
    FP16 = 1


class SparseAlgo(OpenEnum):
    """The pattern of the zeros in sparse weights."""

    RANDOM = 0
    SIMD_OC = 1


class QuantizeAlgo(OpenEnum):
    """The method that calibrated an int8 op."""

    DEFAULT = 0
    OVERFLOW_AWARE = 1
    WINOGRAD_AWARE = 2


class PadValueMode(OpenEnum):
    """What fills the border of a Padding op."""

    CONSTANT = 0
    REFLECT = 1
    SYMMETRIC = 2
    EDGE = 3


class DepthToSpaceMode(OpenEnum):
    """The order of channels and block positions."""

    DCR = 0
    CRD = 1


class OpType(OpenEnum):
    """What an op does. Several types share one parameter table."""

    AbsVal = 0
    QuantizedAdd = 1
    ArgMax = 2
    AsString = 3
    InstanceNorm = 4
    BatchToSpaceND = 5
    Copy = 6
    BinaryOp = 7
    Bnll = 8
    Cast = 9
    Concat = 10
    Const = 11
    Convolution = 12
    ConvolutionDepthwise = 13
    Crop = 14
    CropAndResize = 15
    ImageProcess = 16
    Deconvolution = 17
    DeconvolutionDepthwise = 18
    Dequantize = 19
    DetectionOutput = 20
    Dropout = 21
    Eltwise = 22
    ELU = 23
    Unique = 24
    Exp = 25
    ExpandDims = 26
    Fill = 27
    Flatten = 28
    Im2Col = 29
    Gather = 30
    GatherV2 = 31
    Im2Seq = 32
    InnerProduct = 33
    Input = 34
    Interp = 35
    Log = 36
    LRN = 37
    LSTM = 38
    MatMul = 39
    MoE = 40
    NonMaxSuppression = 41
    NonMaxSuppressionV2 = 42
    Normalize = 43
    Pack = 44
    Padding = 45
    Permute = 46
    Pooling = 47
    Power = 48
    PReLU = 49
    PriorBox = 50
    Proposal = 51
    QuantizedAvgPool = 52
    QuantizedBiasAdd = 53
    QuantizedConcat = 54
    QuantizedDepthwiseConv2D = 55
    QuantizedLogistic = 56
    RasterAndInterpolate = 57
    QuantizedMaxPool = 58
    Texture = 59
    RasterDiff = 60
    QuantizedReshape = 61
    QuantizedSoftmax = 62
    QuantizeMaxMin = 63
    QuantizeV2 = 64
    Range = 65
    Rank = 66
    ReduceJoin = 67
    Reduction = 68
    ReLU = 69
    ReLU6 = 70
    RequantizationRange = 71
    Requantize = 72
    Reshape = 73
    Resize = 74
    RNN = 75
    ROIPooling = 76
    Scale = 77
    Selu = 78
    Seq2Out = 79
    Shape = 80
    Sigmoid = 81
    Size = 82
    Slice = 83
    SliceTf = 84
    Softmax = 85
    SpaceToBatchND = 86
    SpatialProduct = 87
    Col2Im = 88
    Segment = 89
    Squeeze = 90
    StridedSlice = 91
    CastLike = 92
    StringSplit = 93
    StringToNumber = 94
    TanH = 95
    TfQuantizedConv2D = 96
    Threshold = 97
    Tile = 98
    TopKV2 = 99
    Transpose = 100
    UnaryOp = 101
    Unpack = 102
    Where = 103
    Moments = 104
    RNNSequenceGRU = 105
    BatchMatMul = 106
    Unsqueeze = 107
    CosineSimilarity = 108
    DepthToSpace = 109
    SpaceToDepth = 110
    ReverseSequence = 111
    Pooling3D = 112
    Convolution3D = 113
    MatrixBandPart = 114
    GatherND = 115
    DetectionPostProcess = 116
    UnravelIndex = 117
    ScatterNd = 118
    OneHot = 119
    BroadcastTo = 120
    Dilation2D = 121
    Interp3D = 122
    Raster = 128
    ConvertTensor = 129
    ArgMin = 130
    LinSpace = 131
    RandomUniform = 132
    TensorArray = 133
    TensorArraySize = 134
    TensorArrayRead = 135
    TensorArrayWrite = 136
    TensorArrayGather = 137
    TensorArrayScatter = 138
    TensorArraySplit = 139
    TensorArrayConcat = 140
    LSTMBlockCell = 141
    Reverse = 142
    ROIAlign = 143
    RandomNormal = 144
    TensorArrayInsert = 145
    TensorArrayErase = 146
    EyeLike = 147
    CumSum = 148
    Det = 149
    CumProd = 150
    ScatterElements = 151
    GatherElements = 152
    Svd = 153
    Histogram = 154
    DynamicQuant = 155
    Stft = 156
    Plugin = 256
    Select = 257
    ZerosLike = 258
    Broastcast = 259
    SetDiff1D = 260
    ReluGrad = 261
    Identity = 262
    PoolGrad = 263
    SoftmaxGrad = 264
    Conv2DBackPropFilter = 265
    TrainableParam = 266
    BatchNorm = 267
    ConvTranspose3D = 268
    ZeroGrad = 269
    Attention = 299
    FmhaV2 = 300
    Fmhca = 301
    SeqLen2Spatial = 302
    SplitGeLU = 303
    GroupNorm = 304
    LinearAttention = 305
    RoPE = 306
    FusedLinear = 307
    GatedRMSNorm = 308
    Extra = 512
    ConvInt8 = 513
    Int8ToFloat = 514
    DepthwiseConvInt8 = 515
    FloatToInt8 = 517
    EltwiseInt8 = 518
    While = 600
    If = 601
    LayerNorm = 603
    GridSample = 604


class ForwardType(OpenEnum):
    """Backends."""

    CPU = 0
    METAL = 1
    CUDA = 2
    OPENCL = 3
    AUTO = 4
    NNAPI = 5
    OPENGLES = 6
    VULKAN = 7


class Usage(OpenEnum):
    """What the model is for. INFERENCE_STATIC selects a loader that takes every shape from the file."""

    INFERENCE = 0
    TRAIN = 1
    INFERENCE_STATIC = 2


class FusedActivation(OpenEnum):
    """The activation that follows an 8-bit op."""

    kTfLiteActNone = 0
    kTfLiteActRelu = 1
    kTfLiteActRelu1 = 2
    kTfLiteActRelu6 = 3
    kTfLiteActTanh = 4
    kTfLiteActSignBit = 5
    kTfLiteActSigmoid = 6


class ModeFormat(OpenEnum):
    """Whose quantization conventions an op follows."""

    TENSORFLOW = 0
    TFLITE = 1


class QuantizeMode(OpenEnum):
    """How a float range maps to integers."""

    MIN_COMBINED = 0
    MIN_FIRST = 1
    SCALED = 2


class QuantizeRoundMode(OpenEnum):
    """How ties round."""

    HALF_AWAY_FROM_ZERO = 0
    HALF_TO_EVEN = 1


class DataType(OpenEnum):
    """Element types. The runtime computes in float32, int32, int8 and uint8."""

    DT_INVALID = 0
    DT_FLOAT = 1
    DT_DOUBLE = 2
    DT_INT32 = 3
    DT_UINT8 = 4
    DT_INT16 = 5
    DT_INT8 = 6
    DT_STRING = 7
    DT_COMPLEX64 = 8
    DT_INT64 = 9
    DT_BOOL = 10
    DT_QINT8 = 11
    DT_QUINT8 = 12
    DT_QINT32 = 13
    DT_BFLOAT16 = 14
    DT_QINT16 = 15
    DT_QUINT16 = 16
    DT_UINT16 = 17
    DT_COMPLEX128 = 18
    DT_HALF = 19
    DT_RESOURCE = 20
    DT_VARIANT = 21


class MNN_DATA_FORMAT(OpenEnum):
    """Memory layouts. NC4HW4 packs channels in groups and is what convolutions use."""

    NCHW = 0
    NHWC = 1
    NC4HW4 = 2
    NHWC4 = 3
    UNKNOWN = 4


class NetSource(OpenEnum):
    """The framework that a model, or one Slice op, came from."""

    CAFFE = 0
    TENSORFLOW = 1
    TFLITE = 2
    ONNX = 3
    TORCH = 4


class PoolType(OpenEnum):
    """Maximum or mean."""

    MAXPOOL = 0
    AVEPOOL = 1


class PoolPadType(OpenEnum):
    """How a pool pads. CAFFE takes the explicit amounts."""

    CAFFE = 0
    VALID = 1
    SAME = 2


class AvgPoolCountType(OpenEnum):
    """Whether padding counts towards a mean."""

    DEFAULT = 0
    INCLUDE_PADDING = 1
    EXCLUDE_PADDING = 2


class CoordinateTransformationMode(OpenEnum):
    """How output positions map to input positions."""

    NotSet = 0
    AlignCorners = 1
    HalfPixels = 2
    PytorchHalfPixels = 3
    Asymmetric = 4
    TensorflowHalfPixels = 5
    TensorflowCropAndResize = 6


class SampleMode(OpenEnum):
    """How GridSample interpolates."""

    BILINEAR = 0
    NEAREST = 1


class BorderMode(OpenEnum):
    """What GridSample reads outside the image."""

    ZEROS = 0
    CLAMP = 1
    REFLECTION = 2
    CUBE = 3


class CropAndResizeMethod(OpenEnum):
    """How CropAndResize interpolates."""

    BILINEAR = 0
    NEAREST = 1


class ImageFormatType(OpenEnum):
    """Pixel formats."""

    RGBA = 0
    RGB = 1
    BGR = 2
    GRAY = 3
    BGRA = 4
    YCrCb = 5
    YUV = 6
    HSV = 7
    XYZ = 8
    BGR555 = 9
    BGR565 = 10
    YUV_NV21 = 11
    YUV_NV12 = 12
    YUV_I420 = 13
    HSV_FULL = 14


class FilterType(OpenEnum):
    """How ImageProcess interpolates."""

    NEAREST = 0
    BILINEAR = 1
    BICUBIC = 2


class WrapType(OpenEnum):
    """What ImageProcess reads outside the image."""

    CLAMP_TO_EDGE = 0
    ZERO = 1
    REPEAT = 2


class BinaryOp(Table):
    """A broadcasting op of two inputs. `activationType` 1 appends a ReLU."""

    opType: BinaryOpOperation = BinaryOpOperation.ADD
    T: DataType = DataType.DT_FLOAT
    activationType: int = 0


class UnaryOp(Table):
    """An elementwise op of one input."""

    opType: UnaryOpOperation = UnaryOpOperation.ABS
    T: DataType = DataType.DT_INVALID
    tableInt8: Payload | None = None


class Eltwise(Table):
    """An op over inputs of one shape."""

    type: EltwiseType = EltwiseType.PROD
    coeff: builtins.list[float] | None = None


class Relu(Table):
    """A ReLU, leaky when `slope` is not 0."""

    slope: float = 0.0


class Relu6(Table):
    """A clip to any range."""

    minValue: float = 0.0
    maxValue: float = 6.0


class PRelu(Table):
    """A leaky ReLU with a slope for each channel."""

    slopeCount: int = 0
    slope: Payload | None = None


class ELU(Table):
    """The exponential linear unit."""

    alpha: float = 0.0


class Selu(Table):
    """The scaled exponential linear unit."""

    scale: float = 0.0
    alpha: float = 0.0


class CastParam(Table):
    """A change of element type."""

    srcT: DataType = DataType.DT_INVALID
    dstT: DataType = DataType.DT_INVALID


class ReductionParam(Table):
    """A reduction. An absent `dim` reduces every axis; an empty one does not."""

    operation: ReductionType = ReductionType.SUM
    dim: builtins.list[int] | None = None
    coeff: float = 0.0
    keepDims: bool = False
    dType: DataType = DataType.DT_FLOAT


class ArgMax(Table):
    """Parameters of ArgMax and ArgMin."""

    outMaxVal: int = 0
    topK: int = 0
    axis: int = 0
    softmaxThreshold: int = 0


class TopKV2(Table):
    """The k largest or smallest values, with their indexes."""

    T: DataType = DataType.DT_FLOAT
    sorted: bool = False
    largest: bool = True


class CumSum(Table):
    """A running sum."""

    exclusive: bool = False
    reverse: bool = False


class RandomUniform(Table):
    """Parameters of RandomUniform and RandomNormal."""

    seed: int = 0
    seed2: int = 0
    type: DataType = DataType.DT_FLOAT
    low: float = 0.0
    high: float = 1.0


class Range(Table):
    """An arithmetic sequence."""

    Tidx: DataType = DataType.DT_INVALID


class Fill(Table):
    """A tensor of one repeated value."""


class OneHotParam(Table):
    """One-hot encoding."""

    dType: DataType = DataType.DT_FLOAT
    axis: int = -1


class StftParam(Table):
    """A short-time Fourier transform."""

    n_fft: int = 0
    hop_length: int = 0
    abs: bool = True


class IfParam(Table):
    """Runs one of two subgraphs. The aliases tie their tensors, by name, to the op's."""

    then_graph: str | None = None
    else_graph: str | None = None
    aliases_inputs: builtins.list[StringVec] | None = None
    aliases_outputs: builtins.list[StringVec] | None = None


class WhileParam(Table):
    """Repeats a subgraph. The aliases tie its tensors, by name, to the op's."""

    cond_graph: str | None = None
    body_graph: str | None = None
    aliases_inputs: builtins.list[StringVec] | None = None
    aliases_outputs: builtins.list[str] | None = None
    aliases_updates: builtins.list[StringVec] | None = None


class TensorArray(Table):
    """A list of tensors that loops read and write."""

    dynamic_size: bool = False
    identical_element_shapes: bool = False
    element_shape: builtins.list[int] | None = None
    T: DataType = DataType.DT_FLOAT
    axis: int = 0
    keepdims: bool = True
    new_axis: bool = False


class Plugin(Table):
    """An op that the application registers."""

    type: str | None = None
    attr: builtins.list[Attribute] | None = None


class Extra(Table):
    """An op known by name only. Also the root of the buffer in ExtraInfo."""

    type: str | None = None
    engine: str | None = None
    info: Payload | None = None
    attr: builtins.list[Attribute] | None = None
    vector: bool = False


class Convolution2DCommon(Table):
    """The geometry of a 2-D convolution. `pads`, when present, overrides `padX` and `padY`."""

    padX: int = 0
    padY: int = 0
    kernelX: int = 1
    kernelY: int = 1
    strideX: int = 1
    strideY: int = 1
    dilateX: int = 1
    dilateY: int = 1
    padMode: PadMode = PadMode.CAFFE
    group: int = 1
    outputCount: int = 0
    inputCount: int = 0
    relu: bool = False
    relu6: bool = False
    pads: builtins.list[int] | None = None
    outPads: builtins.list[int] | None = None
    hasOutputShape: bool = False


class Convolution3DCommon(Table):
    """The geometry of a 3-D convolution."""

    dilates: builtins.list[int] | None = None
    strides: builtins.list[int] | None = None
    kernels: builtins.list[int] | None = None
    pads: builtins.list[int] | None = None
    padMode: PadMode = PadMode.CAFFE
    inputCount: int = 0
    outputCount: int = 0
    relu: bool = False
    relu6: bool = False
    group: int = 1
    outPads: builtins.list[int] | None = None
    hasOutputShape: bool = False


class IDSTQuan(Table):
    """Encoded weights. `type`: 0 sparse float, 1 packed integers, 2 sparse integers, 3 float16, 4 raw int8."""

    buffer: Payload | None = None
    alpha: Payload | None = None
    type: int = 0
    useInt32: bool = False
    quantScale: float = 0.0
    scaleIn: float = 0.0
    scaleOut: float = 0.0
    aMaxOrBits: int = 0
    aMin: int = 0
    readType: int = 0
    has_scaleInt: bool = False
    shapeInt32: bool = False
    weightSize: int = 0
    index: Payload | None = None
    alphaFp16: Payload | None = None
    scaleStorage: ScaleStorageType = ScaleStorageType.FP32


class SparseCommon(Table):
    """How sparse weights are blocked. `args` must stay sorted by key."""

    method: SparseAlgo = SparseAlgo.RANDOM
    args: builtins.list[Attribute] | None = None


class QuantizedFloatParam(Table):
    """Parameters of an op that computes in int8."""

    weight: Payload | None = None
    bias: Payload | None = None
    scale: Payload | None = None
    tensorScale: Payload | None = None
    method: QuantizeAlgo = QuantizeAlgo.DEFAULT
    nbits: int = 8
    zeroPoint: int = 0
    outputZeroPoint: int = 0
    clampMin: int = -128
    clampMax: int = 127
    winogradAttr: builtins.list[int] | None = None
    outputDataType: DataType = DataType.DT_INT8
    floatzeros: Payload | None = None


class Convolution2D(Table):
    """Parameters of the convolutions, the deconvolutions and Dilation2D."""

    common: Convolution2DCommon | None = None
    weight: Payload | None = None
    bias: Payload | None = None
    quanParameter: IDSTQuan | None = None
    symmetricQuan: QuantizedFloatParam | None = None
    sparseParameter: SparseCommon | None = None
    external: builtins.list[int] | None = None


class Convolution3D(Table):
    """Parameters of Convolution3D and ConvTranspose3D. The runtime ignores `external`."""

    common: Convolution3DCommon | None = None
    weight: Payload | None = None
    bias: Payload | None = None
    external: builtins.list[int] | None = None


class InnerProduct(Table):
    """A fully connected layer, as Caffe has it."""

    outputCount: int = 0
    biasTerm: int = 0
    weightSize: int = 0
    weight: Payload | None = None
    bias: Payload | None = None
    axis: int = 0
    transpose: bool = False
    quanParameter: IDSTQuan | None = None


class MatMul(Table):
    """A matrix product of two inputs."""

    T: DataType = DataType.DT_INVALID
    transposeA: bool = False
    transposeB: bool = False
    weight: Payload | None = None
    bias: Payload | None = None


class BatchMatMulParam(Table):
    """A matrix product over leading batch axes."""

    adjX: bool = False
    adjY: bool = False


class Input(Table):
    """A graph input. An open dimension is 0 or -1."""

    dims: builtins.list[int] | None = None
    dtype: DataType = DataType.DT_FLOAT
    dformat: MNN_DATA_FORMAT = MNN_DATA_FORMAT.NC4HW4


class Axis(Table):
    """The one axis that Concat, Softmax, Gather and others work along."""

    axis: int = 0


class TensorConvertInfo(Table):
    """A change of memory layout."""

    source: MNN_DATA_FORMAT = MNN_DATA_FORMAT.NCHW
    dest: MNN_DATA_FORMAT = MNN_DATA_FORMAT.NCHW


class Reshape(Table):
    """A new shape, from `dims` or from a second input."""

    dims: builtins.list[int] | None = None
    dimType: MNN_DATA_FORMAT = MNN_DATA_FORMAT.NCHW


class Flatten(Table):
    """Merges a run of axes."""

    axis: int = 0
    endAxis: int = 0


class SqueezeParam(Table):
    """The axes that Squeeze removes or Unsqueeze adds."""

    squeezeDims: builtins.list[int] | None = None


class ExpandDims(Table):
    """Adds one axis of length 1."""

    T: DataType = DataType.DT_INVALID
    Tdim: DataType = DataType.DT_INVALID
    axis: int = 0


class Permute(Table):
    """Reorders axes. An absent `dims` reverses them."""

    dims: builtins.list[int] | None = None


class Transpose(Table):
    """Reorders axes as a second input says."""

    Tperm: DataType = DataType.DT_INVALID


class PackParam(Table):
    """Stacks inputs along a new axis."""

    dataType: DataType = DataType.DT_INVALID
    axis: int = 0


class Slice(Table):
    """Splits along an axis. `sourceType` says whether `slicePoints` are positions or lengths."""

    axis: int = 0
    slicePoints: builtins.list[int] | None = None
    sourceType: NetSource = NetSource.CAFFE


class SliceTf(Table):
    """Takes a box, given by inputs for its start and size."""

    T: DataType = DataType.DT_INVALID


class StridedSliceParam(Table):
    """A strided slice. `fromType` 1 means ONNX's inputs, 0 TensorFlow's masks."""

    Index: DataType = DataType.DT_INVALID
    T: DataType = DataType.DT_INVALID
    beginMask: int = 0
    endMask: int = 0
    ellipsisMask: int = 0
    newAxisMask: int = 0
    shrinkAxisMask: int = 0
    fromType: int = 0


class Crop(Table):
    """Crops one input to the size of another."""

    axis: int = 2
    offset: builtins.list[int] | None = None


class Gather(Table):
    """Picks rows by index."""

    Tindices: DataType = DataType.DT_INVALID
    Tparams: DataType = DataType.DT_INVALID
    validateIndices: bool = False
    axis: int = 0


class GatherV2(Table):
    """Picks slices by index along an axis."""

    Taxis: DataType = DataType.DT_INVALID
    Tindices: DataType = DataType.DT_INVALID
    Tparams: DataType = DataType.DT_INVALID


class PadParam(Table):
    """Parameters of Padding."""

    mode: PadValueMode = PadValueMode.CONSTANT


class SpaceBatch(Table):
    """Moves spatial blocks to or from the batch axis."""

    blockShape: Blob | None = None
    padding: Blob | None = None


class DepthSpaceParam(Table):
    """Moves spatial blocks to or from the channel axis."""

    blockSize: int = 0
    mode: DepthToSpaceMode = DepthToSpaceMode.DCR


class ReverseSequenceParam(Table):
    """Reverses each sequence of a batch up to its length."""

    batchDim: int = 0
    seqDim: int = 0


class ShapeParam(Table):
    """The range of axes that a Shape op reports."""

    hasStart: bool = False
    start: int = 0
    hasEnd: bool = False
    end: int = 0


class Size(Table):
    """The number of elements."""

    outputDataType: DataType = DataType.DT_INVALID


class Rank(Table):
    """The number of axes."""


class AsString(Table):
    """Formats numbers as text."""

    T: DataType = DataType.DT_INVALID
    precision: int = 0
    scientific: bool = False
    shortest: bool = False
    width: int = 0
    fillString: str | None = None


class ReduceJoin(Table):
    """Joins strings along axes."""

    keepDims: bool = False
    separator: str | None = None


class Op(Table):
    """One node. Tensors are numbered by their place in the graph's list of names."""

    inputIndexes: builtins.list[int] | None = None
    main: Table | None = None
    name: str | None = None
    outputIndexes: builtins.list[int] | None = None
    type: OpType = OpType.AbsVal
    defaultDimentionFormat: MNN_DATA_FORMAT = MNN_DATA_FORMAT.NHWC
    externalPath: str | None = None

    @property
    def inputs(self) -> builtins.list[int]:
        """`inputIndexes`, or an empty list if that is absent."""
        return self.inputIndexes or []

    @property
    def outputs(self) -> builtins.list[int]:
        """`outputIndexes`, or an empty list if that is absent."""
        return self.outputIndexes or []


class RegionCommand(Table):
    """One step in the body of a LoopParam."""

    op: Op | None = None
    steps: builtins.list[int] | None = None
    size: builtins.list[int] | None = None
    indexes: builtins.list[int] | None = None
    view: builtins.list[View] | None = None
    fuse: int = -1
    iterIndexes: builtins.list[int] | None = None


class LoopParam(Table):
    """A fixed loop over strided views, used by While ops that have no subgraph."""

    tensorNumber: int = 0
    outputIndexes: builtins.list[int] | None = None
    inputIndexes: builtins.list[int] | None = None
    extraTensorInfos: builtins.list[TensorDescribe] | None = None
    parallel: bool = True
    loopNumber: int = 0
    commands: builtins.list[RegionCommand] | None = None
    initCommand: builtins.list[RegionCommand] | None = None


class SubGraphProto(Table):
    """A graph that If and While ops call by name. It numbers its own tensors."""

    name: str | None = None
    inputs: builtins.list[int] | None = None
    outputs: builtins.list[int] | None = None
    tensors: builtins.list[str] | None = None
    nodes: builtins.list[Op] | None = None
    extraTensorDescribe: builtins.list[TensorDescribe] | None = None


class ExtraInfo(Table):
    """Metadata. `buffer` is a nested flatbuffer whose root is Extra."""

    buffer: Payload | None = None
    name: str | None = None
    version: str | None = None


class Net(Table):
    """The root of a .mnn file."""

    bizCode: str | None = None
    extraTensorDescribe: builtins.list[TensorDescribe] | None = None
    extraInfo: ExtraInfo | None = None
    oplists: builtins.list[Op] | None = None
    outputName: builtins.list[str] | None = None
    preferForwardType: ForwardType = ForwardType.CPU
    sourceType: NetSource = NetSource.CAFFE
    tensorName: builtins.list[str] | None = None
    tensorNumber: int = 0
    usage: Usage = Usage.INFERENCE
    subgraphs: builtins.list[SubGraphProto] | None = None
    mnn_uuid: str | None = None


class Scale(Table):
    """y = x * scaleData + biasData, by channel."""

    channels: int = 0
    scaleData: Payload | None = None
    biasData: Payload | None = None
    external: builtins.list[int] | None = None


class BatchNorm(Table):
    """Batch or instance normalization with stored statistics."""

    channels: int = 0
    slopeData: Payload | None = None
    meanData: Payload | None = None
    varData: Payload | None = None
    biasData: Payload | None = None
    Adata: Payload | None = None
    Bdata: Payload | None = None
    epsilon: float = 0.001


class LayerNorm(Table):
    """Layer or RMS normalization. Inline, `gamma` counts only together with `beta`."""

    axis: builtins.list[int] | None = None
    epsilon: float = 0.0
    gamma: Payload | None = None
    beta: Payload | None = None
    group: int = 1
    external: builtins.list[int] | None = None
    useRMSNorm: bool = False


class GroupNorm(Table):
    """Normalization over groups of channels. The CPU backend lacks it."""

    axis: int = 0
    epsilon: float = 0.0
    gamma: Payload | None = None
    beta: Payload | None = None
    group: int = 1
    bSwish: int = 0
    external: builtins.list[int] | None = None


class LRN(Table):
    """Local response normalization."""

    regionType: int = 0
    localSize: int = 0
    alpha: float = 0.0
    beta: float = 0.0
    bias: float = 1.0


class Normalize(Table):
    """L2 normalization with a learnt scale."""

    acrossSpatial: int = 0
    channelShared: int = 0
    eps: float = 0.0
    scale: Payload | None = None


class MomentsParam(Table):
    """Mean and variance over axes."""

    dim: builtins.list[int] | None = None
    keepDims: bool = True
    dType: DataType = DataType.DT_FLOAT


class QuantizedParam(Table):
    """real = (integer - zeroPoint) * scale."""

    zeroPoint: int = 0
    scale: float = 0.0


class QuantizeV2(Table):
    """Float to integer."""

    type: DataType = DataType.DT_INVALID
    mode: QuantizeMode = QuantizeMode.MIN_COMBINED
    roundMode: QuantizeRoundMode = QuantizeRoundMode.HALF_AWAY_FROM_ZERO


class QuantizeMaxMin(Table):
    """The range of a tensor, for quantizing it."""

    T: DataType = DataType.DT_INVALID


class Dequantize(Table):
    """Integer to float."""

    inputQuantizedParam: QuantizedParam | None = None
    mode: QuantizeMode = QuantizeMode.MIN_COMBINED
    modelFormat: ModeFormat = ModeFormat.TENSORFLOW
    type: DataType = DataType.DT_INVALID


class Requantize(Table):
    """Wide integers to narrow ones."""


class RequantizationRange(Table):
    """The range for a Requantize op."""


class TfQuantizedConv2D(Table):
    """An 8-bit convolution."""

    bias: Payload | None = None
    biasflag: bool = False
    common: Convolution2DCommon | None = None
    weight: Payload | None = None
    activationType: FusedActivation = FusedActivation.kTfLiteActNone
    multiplier: int = 0
    outMax: int = 0
    outMin: int = 0
    shift: int = 0
    biasQuantizedParam: QuantizedParam | None = None
    depthMultiplier: int = 0
    filterQuantizedParam: QuantizedParam | None = None
    inputQuantizedParam: QuantizedParam | None = None
    modelFormat: ModeFormat = ModeFormat.TENSORFLOW
    outputQuantizedParam: QuantizedParam | None = None


class QuantizedMatMul(Table):
    """An 8-bit matrix product."""

    transposeA: bool = False
    transposeB: bool = False


class QuantizedAdd(Table):
    """An 8-bit sum."""

    activationType: FusedActivation = FusedActivation.kTfLiteActNone
    input1QuantizedParam: QuantizedParam | None = None
    input2QuantizedParam: QuantizedParam | None = None
    outputQuantizedParam: QuantizedParam | None = None


class QuantizedBiasAdd(Table):
    """Adds a stored bias to an 8-bit tensor."""

    bias: Payload | None = None
    inputType: DataType = DataType.DT_INVALID
    max: int = 0
    min: int = 0
    outputType: DataType = DataType.DT_INVALID


class EltwiseInt8(Table):
    """An int8 op over inputs of one shape."""

    type: EltwiseType = EltwiseType.PROD
    inputQuan0: QuantizedFloatParam | None = None
    inputQuan1: QuantizedFloatParam | None = None
    outputQuan: QuantizedFloatParam | None = None


class QuantizedConcat(Table):
    """An 8-bit concatenation."""

    activationType: FusedActivation = FusedActivation.kTfLiteActNone
    axis: int = 0
    inputScale: builtins.list[float] | None = None
    inputZeroPoint: builtins.list[int] | None = None
    outputQuantizedParam: QuantizedParam | None = None


class QuantizedReshape(Table):
    """An 8-bit reshape."""

    dims: builtins.list[int] | None = None
    modelFormat: ModeFormat = ModeFormat.TENSORFLOW


class QuantizedAvgPool(Table):
    """8-bit mean pooling."""

    kernelX: int = 0
    kernelY: int = 0
    modelFormat: ModeFormat = ModeFormat.TENSORFLOW
    outputActivationMax: int = 0
    outputActivationMin: int = 0
    padType: PoolPadType = PoolPadType.CAFFE
    padX: int = 0
    padY: int = 0
    strideX: int = 0
    strideY: int = 0
    type: DataType = DataType.DT_INVALID


class QuantizedMaxPool(Table):
    """8-bit maximum pooling."""

    kernelX: int = 0
    kernelY: int = 0
    modelFormat: ModeFormat = ModeFormat.TENSORFLOW
    outputActivationMax: int = 0
    outputActivationMin: int = 0
    padType: PoolPadType = PoolPadType.CAFFE
    padX: int = 0
    padY: int = 0
    strideX: int = 0
    strideY: int = 0
    type: DataType = DataType.DT_INVALID


class QuantizedRelu(Table):
    """An 8-bit ReLU."""

    type: DataType = DataType.DT_INVALID


class QuantizedRelu6(Table):
    """An 8-bit ReLU6."""

    type: DataType = DataType.DT_INVALID


class QuantizedLogistic(Table):
    """An 8-bit sigmoid."""

    inputQuantizedParam: QuantizedParam | None = None
    outputQuantizedParam: QuantizedParam | None = None


class QuantizedSoftmax(Table):
    """An 8-bit softmax."""

    beta: float = 0.0
    inputScale: float = 0.0


class LSTM(Table):
    """An LSTM layer. From ONNX, the weights are inputs instead."""

    outputCount: int = 0
    weightSize: int = 0
    clippingThreshold: float = 0.0
    weightI: Blob | None = None
    weightH: Blob | None = None
    bias: Blob | None = None
    weightIQ: Blob | None = None
    weightIA: Blob | None = None
    quantScale: float = 0.0


class LSTMBlockCell(Table):
    """One LSTM step, as TensorFlow has it."""

    cell_clip: float = 3.0
    forget_bias: float = 1.0
    use_peephole: bool = False


class RNNParam(Table):
    """A GRU layer; `fw` and `bw` are its two directions."""

    numUnits: int = 0
    isBidirectionalRNN: bool = False
    linearBeforeReset: bool = False
    keepAllOutputs: bool = False
    fwGateWeight: Blob | None = None
    fwGateBias: Blob | None = None
    fwCandidateWeight: Blob | None = None
    fwCandidateBias: Blob | None = None
    fwRecurrentBias: Blob | None = None
    bwGateWeight: Blob | None = None
    bwGateBias: Blob | None = None
    bwCandidateWeight: Blob | None = None
    bwCandidateBias: Blob | None = None
    bwRecurrentBias: Blob | None = None


class AttentionParam(Table):
    """Fused attention with a key-value cache."""

    kv_cache: bool = True
    kv_shared_layer: str | None = None
    layer_index: int = -1
    kv_shared_layer_index: int = -1
    mhq_quant: builtins.list[TensorQuantInfo] | None = None
    output_c4: bool = False
    attnScale: float = 0.0


class LinearAttentionParam(Table):
    """Fused linear attention."""

    attn_type: str | None = None
    num_k_heads: int = 0
    num_v_heads: int = 0
    head_k_dim: int = 0
    head_v_dim: int = 0
    use_qk_l2norm: bool = False
    gate_fold: bool = False
    gate_coef: Payload | None = None
    gate_bias: Payload | None = None


class FmhaV2Param(Table):
    """Fused multi-head self-attention."""

    heads: int = 0


class FmhcaParam(Table):
    """Fused multi-head cross-attention."""

    heads: int = 0


class RoPEParam(Table):
    """Rotary position embedding, with optional norms of queries and keys."""

    rope_cut_head_dim: int = 0
    num_head: int = 0
    kv_num_head: int = 0
    head_dim: int = 0
    q_norm: LayerNorm | None = None
    k_norm: LayerNorm | None = None


class FusedLinearParam(Table):
    """Dense layers that share one input. MNN 3.6.1 rejects a model that holds one."""

    convs: builtins.list[Convolution2D] | None = None
    act_silu_mul: bool = False
    has_ln: bool = False
    ln: LayerNorm | None = None
    ln_fold: bool = False


class Blob(Table):
    """A constant tensor. `dataType` decides which one of the data vectors is read."""

    dims: builtins.list[int] | None = None
    dataFormat: MNN_DATA_FORMAT = MNN_DATA_FORMAT.NCHW
    dataType: DataType = DataType.DT_FLOAT
    uint8s: Payload | None = None
    int8s: Payload | None = None
    int32s: Payload | None = None
    int64s: Payload | None = None
    float32s: Payload | None = None
    strings: builtins.list[str] | None = None
    external: builtins.list[int] | None = None


class ListValue(Table):
    """The list form of an attribute's value."""

    s: builtins.list[str] | None = None
    i: builtins.list[int] | None = None
    f: builtins.list[float] | None = None
    b: builtins.list[bool] | None = None
    type: builtins.list[DataType] | None = None


class Attribute(Table):
    """A named value of any type."""

    s: str | None = None
    i: int = 0
    b: bool = False
    key: str | None = None
    type: DataType = DataType.DT_INVALID
    f: float = 0.0
    tensor: Blob | None = None
    list: ListValue | None = None
    func: NamedAttrList | None = None


class NamedAttrList(Table):
    """A nested set of attributes."""

    name: str | None = None
    attr: builtins.list[Attribute] | None = None


class StringVec(Table):
    """One row of a list of string lists."""

    data: builtins.list[str] | None = None


class TensorQuantInfo(Table):
    """The int8 grid of an activation tensor."""

    scale: float = 0.0
    zero: float = 0.0
    min: float = -128.0
    max: float = 127.0
    type: DataType = DataType.DT_INVALID


class View(Table):
    """A strided window on a flat buffer."""

    offset: int = 0
    stride: builtins.list[int] | None = None


class Region(Table):
    """A three-level strided copy from one view to another."""

    src: View | None = None
    dst: View | None = None
    size: builtins.list[int] | None = None
    origin: int = 0


class TensorDescribe(Table):
    """Extra facts about the tensor numbered `index`."""

    blob: Blob | None = None
    index: int = 0
    name: str | None = None
    regions: builtins.list[Region] | None = None
    quantInfo: TensorQuantInfo | None = None


class Pool(Table):
    """2-D pooling."""

    padX: int = 0
    padY: int = 0
    isGlobal: bool = False
    kernelX: int = 0
    kernelY: int = 0
    strideX: int = 0
    strideY: int = 0
    type: PoolType = PoolType.MAXPOOL
    padType: PoolPadType = PoolPadType.CAFFE
    dataType: DataType = DataType.DT_FLOAT
    ceilModel: bool = True
    pads: builtins.list[int] | None = None
    countType: AvgPoolCountType = AvgPoolCountType.DEFAULT


class Pool3D(Table):
    """3-D pooling."""

    strides: builtins.list[int] | None = None
    kernels: builtins.list[int] | None = None
    pads: builtins.list[int] | None = None
    type: PoolType = PoolType.MAXPOOL
    padType: PoolPadType = PoolPadType.CAFFE
    isGlobal: bool = False


class Interp(Table):
    """Resampling. `resizeType`: 1 nearest, 2 bilinear, 3 cubic, 4 nearest with rounding."""

    widthScale: float = 0.0
    heightScale: float = 0.0
    outputWidth: int = 0
    outputHeight: int = 0
    resizeType: int = 0
    alignCorners: bool = False
    halfPixelCenters: bool = False
    widthOffset: float = 0.0
    heightOffset: float = 0.0
    cubicCoeffA: float = -0.75
    ctm: CoordinateTransformationMode = CoordinateTransformationMode.NotSet
    depthScale: float = 0.0
    outputDepth: int = 0
    depthOffset: float = 0.0


class Resize(Table):
    """Bilinear resampling by fixed factors."""

    xScale: float = 0.0
    yScale: float = 0.0


class GridSample(Table):
    """Samples an image at given positions."""

    mode: SampleMode = SampleMode.BILINEAR
    paddingMode: BorderMode = BorderMode.ZEROS
    alignCorners: bool = False
    backward: bool = False


class CropAndResize(Table):
    """Cuts boxes out of images, at one size."""

    extrapolationValue: float = 0.0
    method: CropAndResizeMethod = CropAndResizeMethod.BILINEAR


class RoiParameters(Table):
    """Parameters of ROIPooling and ROIAlign."""

    pooledWidth: int = 0
    pooledHeight: int = 0
    spatialScale: float = 0.0
    samplingRatio: int = -1
    aligned: bool = False
    poolType: PoolType = PoolType.AVEPOOL
    outputGrad: bool = False


class PriorBox(Table):
    """The anchor boxes of an SSD detector."""

    minSizes: builtins.list[float] | None = None
    maxSizes: builtins.list[float] | None = None
    aspectRatios: builtins.list[float] | None = None
    variances: builtins.list[float] | None = None
    flip: bool = False
    clip: bool = False
    imageWidth: int = 0
    imageHeight: int = 0
    stepWidth: int = 0
    stepHeight: int = 0
    offset: float = 0.0


class Proposal(Table):
    """The region proposals of a Faster R-CNN detector."""

    featStride: int = 0
    baseSize: int = 0
    preNmsTopN: int = 0
    afterNmsTopN: int = 0
    nmsThreshold: float = 0.0
    minSize: int = 0
    ratios: Blob | None = None
    scales: Blob | None = None
    anchors: Blob | None = None


class DetectionOutput(Table):
    """Box decoding and suppression, as Caffe has them."""

    classCount: int = 0
    nmsThresholdold: float = 0.0
    nmsTopK: int = 0
    keepTopK: int = 0
    confidenceThreshold: float = 0.0
    shareLocation: int = 0
    backgroundLable: int = 0
    varianceEncodedTarget: int = 0
    codeType: int = 0
    objectnessScore: float = 0.01


class DetectionPostProcessParam(Table):
    """Box decoding and suppression, as TFLite has them."""

    maxDetections: int = 0
    maxClassesPerDetection: int = 0
    detectionsPerClass: int = 0
    nmsScoreThreshold: float = 0.0
    iouThreshold: float = 0.0
    numClasses: int = 0
    useRegularNMS: bool = False
    centerSizeEncoding: builtins.list[float] | None = None


class NonMaxSuppressionV2(Table):
    """Drops overlapping boxes."""


class ImageProcessParam(Table):
    """Color conversion, warping and normalization in one op."""

    filterType: FilterType = FilterType.NEAREST
    sourceFormat: ImageFormatType = ImageFormatType.RGBA
    destFormat: ImageFormatType = ImageFormatType.RGBA
    wrap: WrapType = WrapType.CLAMP_TO_EDGE
    mean: builtins.list[float] | None = None
    normal: builtins.list[float] | None = None
    transform: builtins.list[float] | None = None
    paddingValue: int = 0
    shape: builtins.list[int] | None = None
    outputType: DataType = DataType.DT_INVALID
    draw: bool = False


OpParameter: dict[int, type[Table]] = {
    1: QuantizedAdd,
    2: ArgMax,
    3: AsString,
    4: Axis,
    5: BatchNorm,
    6: BinaryOp,
    7: Blob,
    8: CastParam,
    9: Convolution2D,
    10: Crop,
    11: CropAndResize,
    12: Dequantize,
    13: DetectionOutput,
    14: Eltwise,
    15: ExpandDims,
    16: Fill,
    17: Flatten,
    18: Gather,
    19: GatherV2,
    20: InnerProduct,
    21: Input,
    22: Interp,
    23: LRN,
    24: LSTM,
    25: MatMul,
    26: NonMaxSuppressionV2,
    27: Normalize,
    28: PackParam,
    29: Permute,
    30: Plugin,
    31: Pool,
    32: PRelu,
    33: PriorBox,
    34: Proposal,
    35: QuantizedAvgPool,
    36: QuantizedBiasAdd,
    37: QuantizedConcat,
    38: QuantizedLogistic,
    39: QuantizedMatMul,
    40: QuantizedMaxPool,
    41: QuantizedRelu,
    42: QuantizedRelu6,
    43: QuantizedReshape,
    44: QuantizedSoftmax,
    45: QuantizeMaxMin,
    46: QuantizeV2,
    47: Range,
    48: Rank,
    49: ReduceJoin,
    50: ReductionParam,
    51: Relu,
    52: Relu6,
    53: RequantizationRange,
    54: Requantize,
    55: Reshape,
    56: Resize,
    57: RoiParameters,
    58: Scale,
    59: Selu,
    60: Size,
    61: Slice,
    62: SliceTf,
    63: SpaceBatch,
    64: SqueezeParam,
    65: StridedSliceParam,
    66: TensorConvertInfo,
    67: TfQuantizedConv2D,
    68: TopKV2,
    69: Transpose,
    70: UnaryOp,
    71: MomentsParam,
    72: RNNParam,
    73: BatchMatMulParam,
    74: QuantizedFloatParam,
    75: DepthSpaceParam,
    76: EltwiseInt8,
    77: ReverseSequenceParam,
    78: Extra,
    79: Pool3D,
    80: Convolution3D,
    81: ELU,
    82: DetectionPostProcessParam,
    83: OneHotParam,
    84: PadParam,
    85: WhileParam,
    86: IfParam,
    87: RandomUniform,
    88: LayerNorm,
    89: TensorArray,
    90: LSTMBlockCell,
    91: GridSample,
    92: LoopParam,
    93: ImageProcessParam,
    94: CumSum,
    95: GroupNorm,
    96: FmhaV2Param,
    97: FmhcaParam,
    98: AttentionParam,
    99: StftParam,
    100: LinearAttentionParam,
    101: ShapeParam,
    102: RoPEParam,
    103: FusedLinearParam,
}


BinaryOp.FIELDS = (
    Field("opType", 0, Kind.SCALAR, "i", enum=BinaryOpOperation),
    Field("T", 1, Kind.SCALAR, "i", enum=DataType),
    Field("activationType", 2, Kind.SCALAR, "i"),
)
UnaryOp.FIELDS = (
    Field("opType", 0, Kind.SCALAR, "i", enum=UnaryOpOperation),
    Field("T", 1, Kind.SCALAR, "i", enum=DataType),
    Field("tableInt8", 2, Kind.BULK, "b"),
)
Eltwise.FIELDS = (
    Field("type", 0, Kind.SCALAR, "b", enum=EltwiseType),
    Field("coeff", 1, Kind.SCALARS, "f"),
)
Relu.FIELDS = (
    Field("slope", 0, Kind.SCALAR, "f"),
)
Relu6.FIELDS = (
    Field("minValue", 0, Kind.SCALAR, "f"),
    Field("maxValue", 1, Kind.SCALAR, "f"),
)
PRelu.FIELDS = (
    Field("slopeCount", 0, Kind.SCALAR, "i"),
    Field("slope", 1, Kind.BULK, "f"),
)
ELU.FIELDS = (
    Field("alpha", 0, Kind.SCALAR, "f"),
)
Selu.FIELDS = (
    Field("scale", 0, Kind.SCALAR, "f"),
    Field("alpha", 1, Kind.SCALAR, "f"),
)
CastParam.FIELDS = (
    Field("srcT", 0, Kind.SCALAR, "i", enum=DataType),
    Field("dstT", 1, Kind.SCALAR, "i", enum=DataType),
)
ReductionParam.FIELDS = (
    Field("operation", 0, Kind.SCALAR, "b", enum=ReductionType),
    Field("dim", 1, Kind.SCALARS, "i"),
    Field("coeff", 2, Kind.SCALAR, "f"),
    Field("keepDims", 3, Kind.SCALAR, "?"),
    Field("dType", 4, Kind.SCALAR, "i", enum=DataType),
)
ArgMax.FIELDS = (
    Field("outMaxVal", 0, Kind.SCALAR, "i"),
    Field("topK", 1, Kind.SCALAR, "i"),
    Field("axis", 2, Kind.SCALAR, "i"),
    Field("softmaxThreshold", 3, Kind.SCALAR, "i"),
)
TopKV2.FIELDS = (
    Field("T", 0, Kind.SCALAR, "i", enum=DataType),
    Field("sorted", 1, Kind.SCALAR, "?"),
    Field("largest", 2, Kind.SCALAR, "?"),
)
CumSum.FIELDS = (
    Field("exclusive", 0, Kind.SCALAR, "?"),
    Field("reverse", 1, Kind.SCALAR, "?"),
)
RandomUniform.FIELDS = (
    Field("seed", 0, Kind.SCALAR, "i"),
    Field("seed2", 1, Kind.SCALAR, "i"),
    Field("type", 2, Kind.SCALAR, "i", enum=DataType),
    Field("low", 3, Kind.SCALAR, "f"),
    Field("high", 4, Kind.SCALAR, "f"),
)
Range.FIELDS = (
    Field("Tidx", 0, Kind.SCALAR, "i", enum=DataType),
)
OneHotParam.FIELDS = (
    Field("dType", 0, Kind.SCALAR, "i", enum=DataType),
    Field("axis", 1, Kind.SCALAR, "i"),
)
StftParam.FIELDS = (
    Field("n_fft", 0, Kind.SCALAR, "i"),
    Field("hop_length", 1, Kind.SCALAR, "i"),
    Field("abs", 2, Kind.SCALAR, "?"),
)
IfParam.FIELDS = (
    Field("then_graph", 0, Kind.STRING),
    Field("else_graph", 1, Kind.STRING),
    Field("aliases_inputs", 2, Kind.TABLES, table=StringVec),
    Field("aliases_outputs", 3, Kind.TABLES, table=StringVec),
)
WhileParam.FIELDS = (
    Field("cond_graph", 0, Kind.STRING),
    Field("body_graph", 1, Kind.STRING),
    Field("aliases_inputs", 2, Kind.TABLES, table=StringVec),
    Field("aliases_outputs", 3, Kind.STRINGS),
    Field("aliases_updates", 4, Kind.TABLES, table=StringVec),
)
TensorArray.FIELDS = (
    Field("dynamic_size", 0, Kind.SCALAR, "?"),
    Field("identical_element_shapes", 1, Kind.SCALAR, "?"),
    Field("element_shape", 2, Kind.SCALARS, "i"),
    Field("T", 3, Kind.SCALAR, "i", enum=DataType),
    Field("axis", 4, Kind.SCALAR, "i"),
    Field("keepdims", 5, Kind.SCALAR, "?"),
    Field("new_axis", 6, Kind.SCALAR, "?"),
)
Plugin.FIELDS = (
    Field("type", 0, Kind.STRING),
    Field("attr", 1, Kind.TABLES, table=Attribute),
)
Extra.FIELDS = (
    Field("type", 0, Kind.STRING),
    Field("engine", 1, Kind.STRING),
    Field("info", 2, Kind.BULK, "b"),
    Field("attr", 3, Kind.TABLES, table=Attribute),
    Field("vector", 4, Kind.SCALAR, "?"),
)
Convolution2DCommon.FIELDS = (
    Field("padX", 0, Kind.SCALAR, "i"),
    Field("padY", 1, Kind.SCALAR, "i"),
    Field("kernelX", 2, Kind.SCALAR, "i"),
    Field("kernelY", 3, Kind.SCALAR, "i"),
    Field("strideX", 4, Kind.SCALAR, "i"),
    Field("strideY", 5, Kind.SCALAR, "i"),
    Field("dilateX", 6, Kind.SCALAR, "i"),
    Field("dilateY", 7, Kind.SCALAR, "i"),
    Field("padMode", 8, Kind.SCALAR, "b", enum=PadMode),
    Field("group", 9, Kind.SCALAR, "i"),
    Field("outputCount", 10, Kind.SCALAR, "i"),
    Field("inputCount", 11, Kind.SCALAR, "i"),
    Field("relu", 12, Kind.SCALAR, "?"),
    Field("relu6", 13, Kind.SCALAR, "?"),
    Field("pads", 14, Kind.SCALARS, "i"),
    Field("outPads", 15, Kind.SCALARS, "i"),
    Field("hasOutputShape", 16, Kind.SCALAR, "?"),
)
Convolution3DCommon.FIELDS = (
    Field("dilates", 0, Kind.SCALARS, "i"),
    Field("strides", 1, Kind.SCALARS, "i"),
    Field("kernels", 2, Kind.SCALARS, "i"),
    Field("pads", 3, Kind.SCALARS, "i"),
    Field("padMode", 4, Kind.SCALAR, "b", enum=PadMode),
    Field("inputCount", 5, Kind.SCALAR, "i"),
    Field("outputCount", 6, Kind.SCALAR, "i"),
    Field("relu", 7, Kind.SCALAR, "?"),
    Field("relu6", 8, Kind.SCALAR, "?"),
    Field("group", 9, Kind.SCALAR, "i"),
    Field("outPads", 10, Kind.SCALARS, "i"),
    Field("hasOutputShape", 11, Kind.SCALAR, "?"),
)
IDSTQuan.FIELDS = (
    Field("buffer", 0, Kind.BULK, "b"),
    Field("alpha", 1, Kind.BULK, "f"),
    Field("type", 2, Kind.SCALAR, "i"),
    Field("useInt32", 3, Kind.SCALAR, "?"),
    Field("quantScale", 4, Kind.SCALAR, "f"),
    Field("scaleIn", 5, Kind.SCALAR, "f"),
    Field("scaleOut", 6, Kind.SCALAR, "f"),
    Field("aMaxOrBits", 7, Kind.SCALAR, "i"),
    Field("aMin", 8, Kind.SCALAR, "i"),
    Field("readType", 9, Kind.SCALAR, "i"),
    Field("has_scaleInt", 10, Kind.SCALAR, "?"),
    Field("shapeInt32", 11, Kind.SCALAR, "?"),
    Field("weightSize", 12, Kind.SCALAR, "I"),
    Field("index", 13, Kind.BULK, "I"),
    Field("alphaFp16", 14, Kind.BULK, "H"),
    Field("scaleStorage", 15, Kind.SCALAR, "b", enum=ScaleStorageType),
)
SparseCommon.FIELDS = (
    Field("method", 0, Kind.SCALAR, "b", enum=SparseAlgo),
    Field("args", 1, Kind.TABLES, table=Attribute),
)
QuantizedFloatParam.FIELDS = (
    Field("weight", 0, Kind.BULK, "b"),
    Field("bias", 1, Kind.BULK, "i"),
    Field("scale", 2, Kind.BULK, "f"),
    Field("tensorScale", 3, Kind.BULK, "f"),
    Field("method", 4, Kind.SCALAR, "b", enum=QuantizeAlgo),
    Field("nbits", 5, Kind.SCALAR, "i"),
    Field("zeroPoint", 6, Kind.SCALAR, "b"),
    Field("outputZeroPoint", 7, Kind.SCALAR, "b"),
    Field("clampMin", 8, Kind.SCALAR, "b"),
    Field("clampMax", 9, Kind.SCALAR, "b"),
    Field("winogradAttr", 10, Kind.SCALARS, "i"),
    Field("outputDataType", 11, Kind.SCALAR, "i", enum=DataType),
    Field("floatzeros", 12, Kind.BULK, "f"),
)
Convolution2D.FIELDS = (
    Field("common", 0, Kind.TABLE, table=Convolution2DCommon),
    Field("weight", 1, Kind.BULK, "f"),
    Field("bias", 2, Kind.BULK, "f"),
    Field("quanParameter", 3, Kind.TABLE, table=IDSTQuan),
    Field("symmetricQuan", 4, Kind.TABLE, table=QuantizedFloatParam),
    Field("sparseParameter", 5, Kind.TABLE, table=SparseCommon),
    Field("external", 6, Kind.SCALARS, "q"),
)
Convolution3D.FIELDS = (
    Field("common", 0, Kind.TABLE, table=Convolution3DCommon),
    Field("weight", 1, Kind.BULK, "f"),
    Field("bias", 2, Kind.BULK, "f"),
    Field("external", 3, Kind.SCALARS, "q"),
)
InnerProduct.FIELDS = (
    Field("outputCount", 0, Kind.SCALAR, "i"),
    Field("biasTerm", 1, Kind.SCALAR, "i"),
    Field("weightSize", 2, Kind.SCALAR, "i"),
    Field("weight", 3, Kind.BULK, "f"),
    Field("bias", 4, Kind.BULK, "f"),
    Field("axis", 5, Kind.SCALAR, "i"),
    Field("transpose", 6, Kind.SCALAR, "?"),
    Field("quanParameter", 7, Kind.TABLE, table=IDSTQuan),
)
MatMul.FIELDS = (
    Field("T", 0, Kind.SCALAR, "i", enum=DataType),
    Field("transposeA", 1, Kind.SCALAR, "?"),
    Field("transposeB", 2, Kind.SCALAR, "?"),
    Field("weight", 3, Kind.BULK, "f"),
    Field("bias", 4, Kind.BULK, "f"),
)
BatchMatMulParam.FIELDS = (
    Field("adjX", 0, Kind.SCALAR, "?"),
    Field("adjY", 1, Kind.SCALAR, "?"),
)
Input.FIELDS = (
    Field("dims", 0, Kind.SCALARS, "i"),
    Field("dtype", 1, Kind.SCALAR, "i", enum=DataType),
    Field("dformat", 2, Kind.SCALAR, "b", enum=MNN_DATA_FORMAT),
)
Axis.FIELDS = (
    Field("axis", 0, Kind.SCALAR, "i"),
)
TensorConvertInfo.FIELDS = (
    Field("source", 0, Kind.SCALAR, "b", enum=MNN_DATA_FORMAT),
    Field("dest", 1, Kind.SCALAR, "b", enum=MNN_DATA_FORMAT),
)
Reshape.FIELDS = (
    Field("dims", 0, Kind.SCALARS, "i"),
    Field("dimType", 1, Kind.SCALAR, "b", enum=MNN_DATA_FORMAT),
)
Flatten.FIELDS = (
    Field("axis", 0, Kind.SCALAR, "i"),
    Field("endAxis", 1, Kind.SCALAR, "i"),
)
SqueezeParam.FIELDS = (
    Field("squeezeDims", 0, Kind.SCALARS, "i"),
)
ExpandDims.FIELDS = (
    Field("T", 0, Kind.SCALAR, "i", enum=DataType),
    Field("Tdim", 1, Kind.SCALAR, "i", enum=DataType),
    Field("axis", 2, Kind.SCALAR, "i"),
)
Permute.FIELDS = (
    Field("dims", 0, Kind.SCALARS, "i"),
)
Transpose.FIELDS = (
    Field("Tperm", 0, Kind.SCALAR, "i", enum=DataType),
)
PackParam.FIELDS = (
    Field("dataType", 0, Kind.SCALAR, "i", enum=DataType),
    Field("axis", 1, Kind.SCALAR, "i"),
)
Slice.FIELDS = (
    Field("axis", 0, Kind.SCALAR, "i"),
    Field("slicePoints", 1, Kind.SCALARS, "i"),
    Field("sourceType", 2, Kind.SCALAR, "b", enum=NetSource),
)
SliceTf.FIELDS = (
    Field("T", 0, Kind.SCALAR, "i", enum=DataType),
)
StridedSliceParam.FIELDS = (
    Field("Index", 0, Kind.SCALAR, "i", enum=DataType),
    Field("T", 1, Kind.SCALAR, "i", enum=DataType),
    Field("beginMask", 2, Kind.SCALAR, "i"),
    Field("endMask", 3, Kind.SCALAR, "i"),
    Field("ellipsisMask", 4, Kind.SCALAR, "i"),
    Field("newAxisMask", 5, Kind.SCALAR, "i"),
    Field("shrinkAxisMask", 6, Kind.SCALAR, "i"),
    Field("fromType", 7, Kind.SCALAR, "i"),
)
Crop.FIELDS = (
    Field("axis", 0, Kind.SCALAR, "i"),
    Field("offset", 1, Kind.SCALARS, "i"),
)
Gather.FIELDS = (
    Field("Tindices", 0, Kind.SCALAR, "i", enum=DataType),
    Field("Tparams", 1, Kind.SCALAR, "i", enum=DataType),
    Field("validateIndices", 2, Kind.SCALAR, "?"),
    Field("axis", 3, Kind.SCALAR, "i"),
)
GatherV2.FIELDS = (
    Field("Taxis", 0, Kind.SCALAR, "i", enum=DataType),
    Field("Tindices", 1, Kind.SCALAR, "i", enum=DataType),
    Field("Tparams", 2, Kind.SCALAR, "i", enum=DataType),
)
PadParam.FIELDS = (
    Field("mode", 0, Kind.SCALAR, "b", enum=PadValueMode),
)
SpaceBatch.FIELDS = (
    Field("blockShape", 0, Kind.TABLE, table=Blob),
    Field("padding", 1, Kind.TABLE, table=Blob),
)
DepthSpaceParam.FIELDS = (
    Field("blockSize", 0, Kind.SCALAR, "i"),
    Field("mode", 1, Kind.SCALAR, "b", enum=DepthToSpaceMode),
)
ReverseSequenceParam.FIELDS = (
    Field("batchDim", 0, Kind.SCALAR, "i"),
    Field("seqDim", 1, Kind.SCALAR, "i"),
)
ShapeParam.FIELDS = (
    Field("hasStart", 0, Kind.SCALAR, "?"),
    Field("start", 1, Kind.SCALAR, "i"),
    Field("hasEnd", 2, Kind.SCALAR, "?"),
    Field("end", 3, Kind.SCALAR, "i"),
)
Size.FIELDS = (
    Field("outputDataType", 0, Kind.SCALAR, "i", enum=DataType),
)
AsString.FIELDS = (
    Field("T", 0, Kind.SCALAR, "i", enum=DataType),
    Field("precision", 1, Kind.SCALAR, "i"),
    Field("scientific", 2, Kind.SCALAR, "?"),
    Field("shortest", 3, Kind.SCALAR, "?"),
    Field("width", 4, Kind.SCALAR, "i"),
    Field("fillString", 5, Kind.STRING),
)
ReduceJoin.FIELDS = (
    Field("keepDims", 0, Kind.SCALAR, "?"),
    Field("separator", 1, Kind.STRING),
)
Op.FIELDS = (
    Field("inputIndexes", 0, Kind.SCALARS, "i"),
    Field("main", 2, Kind.UNION, members=OpParameter),
    Field("name", 3, Kind.STRING),
    Field("outputIndexes", 4, Kind.SCALARS, "i"),
    Field("type", 5, Kind.SCALAR, "i", enum=OpType),
    Field("defaultDimentionFormat", 6, Kind.SCALAR, "b", enum=MNN_DATA_FORMAT),
    Field("externalPath", 7, Kind.STRING),
)
RegionCommand.FIELDS = (
    Field("op", 0, Kind.TABLE, table=Op),
    Field("steps", 1, Kind.SCALARS, "i"),
    Field("size", 2, Kind.SCALARS, "i"),
    Field("indexes", 3, Kind.SCALARS, "i"),
    Field("view", 4, Kind.TABLES, table=View),
    Field("fuse", 5, Kind.SCALAR, "i"),
    Field("iterIndexes", 6, Kind.SCALARS, "i"),
)
LoopParam.FIELDS = (
    Field("tensorNumber", 0, Kind.SCALAR, "i"),
    Field("outputIndexes", 1, Kind.SCALARS, "i"),
    Field("inputIndexes", 2, Kind.SCALARS, "i"),
    Field("extraTensorInfos", 3, Kind.TABLES, table=TensorDescribe),
    Field("parallel", 4, Kind.SCALAR, "?"),
    Field("loopNumber", 5, Kind.SCALAR, "i"),
    Field("commands", 6, Kind.TABLES, table=RegionCommand),
    Field("initCommand", 7, Kind.TABLES, table=RegionCommand),
)
SubGraphProto.FIELDS = (
    Field("name", 0, Kind.STRING),
    Field("inputs", 1, Kind.SCALARS, "i"),
    Field("outputs", 2, Kind.SCALARS, "i"),
    Field("tensors", 3, Kind.STRINGS),
    Field("nodes", 4, Kind.TABLES, table=Op),
    Field("extraTensorDescribe", 5, Kind.TABLES, table=TensorDescribe),
)
ExtraInfo.FIELDS = (
    Field("buffer", 0, Kind.BULK, "b"),
    Field("name", 1, Kind.STRING),
    Field("version", 2, Kind.STRING),
)
Net.FIELDS = (
    Field("bizCode", 0, Kind.STRING),
    Field("extraTensorDescribe", 1, Kind.TABLES, table=TensorDescribe),
    Field("extraInfo", 2, Kind.TABLE, table=ExtraInfo),
    Field("oplists", 3, Kind.TABLES, table=Op),
    Field("outputName", 4, Kind.STRINGS),
    Field("preferForwardType", 5, Kind.SCALAR, "b", enum=ForwardType),
    Field("sourceType", 6, Kind.SCALAR, "b", enum=NetSource),
    Field("tensorName", 7, Kind.STRINGS),
    Field("tensorNumber", 8, Kind.SCALAR, "i"),
    Field("usage", 9, Kind.SCALAR, "b", enum=Usage),
    Field("subgraphs", 10, Kind.TABLES, table=SubGraphProto),
    Field("mnn_uuid", 11, Kind.STRING),
)
Scale.FIELDS = (
    Field("channels", 0, Kind.SCALAR, "i"),
    Field("scaleData", 1, Kind.BULK, "f"),
    Field("biasData", 2, Kind.BULK, "f"),
    Field("external", 3, Kind.SCALARS, "q"),
)
BatchNorm.FIELDS = (
    Field("channels", 0, Kind.SCALAR, "i"),
    Field("slopeData", 1, Kind.BULK, "f"),
    Field("meanData", 2, Kind.BULK, "f"),
    Field("varData", 3, Kind.BULK, "f"),
    Field("biasData", 4, Kind.BULK, "f"),
    Field("Adata", 5, Kind.BULK, "f"),
    Field("Bdata", 6, Kind.BULK, "f"),
    Field("epsilon", 7, Kind.SCALAR, "f"),
)
LayerNorm.FIELDS = (
    Field("axis", 0, Kind.SCALARS, "i"),
    Field("epsilon", 1, Kind.SCALAR, "f"),
    Field("gamma", 2, Kind.BULK, "f"),
    Field("beta", 3, Kind.BULK, "f"),
    Field("group", 4, Kind.SCALAR, "i"),
    Field("external", 5, Kind.SCALARS, "q"),
    Field("useRMSNorm", 6, Kind.SCALAR, "?"),
)
GroupNorm.FIELDS = (
    Field("axis", 0, Kind.SCALAR, "i"),
    Field("epsilon", 1, Kind.SCALAR, "f"),
    Field("gamma", 2, Kind.BULK, "f"),
    Field("beta", 3, Kind.BULK, "f"),
    Field("group", 4, Kind.SCALAR, "i"),
    Field("bSwish", 5, Kind.SCALAR, "i"),
    Field("external", 6, Kind.SCALARS, "q"),
)
LRN.FIELDS = (
    Field("regionType", 0, Kind.SCALAR, "i"),
    Field("localSize", 1, Kind.SCALAR, "i"),
    Field("alpha", 2, Kind.SCALAR, "f"),
    Field("beta", 3, Kind.SCALAR, "f"),
    Field("bias", 4, Kind.SCALAR, "f"),
)
Normalize.FIELDS = (
    Field("acrossSpatial", 0, Kind.SCALAR, "i"),
    Field("channelShared", 1, Kind.SCALAR, "i"),
    Field("eps", 2, Kind.SCALAR, "f"),
    Field("scale", 3, Kind.BULK, "f"),
)
MomentsParam.FIELDS = (
    Field("dim", 0, Kind.SCALARS, "i"),
    Field("keepDims", 1, Kind.SCALAR, "?"),
    Field("dType", 2, Kind.SCALAR, "i", enum=DataType),
)
QuantizedParam.FIELDS = (
    Field("zeroPoint", 0, Kind.SCALAR, "i"),
    Field("scale", 1, Kind.SCALAR, "f"),
)
QuantizeV2.FIELDS = (
    Field("type", 0, Kind.SCALAR, "i", enum=DataType),
    Field("mode", 1, Kind.SCALAR, "b", enum=QuantizeMode),
    Field("roundMode", 2, Kind.SCALAR, "b", enum=QuantizeRoundMode),
)
QuantizeMaxMin.FIELDS = (
    Field("T", 0, Kind.SCALAR, "i", enum=DataType),
)
Dequantize.FIELDS = (
    Field("inputQuantizedParam", 0, Kind.TABLE, table=QuantizedParam),
    Field("mode", 1, Kind.SCALAR, "b", enum=QuantizeMode),
    Field("modelFormat", 2, Kind.SCALAR, "b", enum=ModeFormat),
    Field("type", 3, Kind.SCALAR, "i", enum=DataType),
)
TfQuantizedConv2D.FIELDS = (
    Field("bias", 0, Kind.BULK, "i"),
    Field("biasflag", 1, Kind.SCALAR, "?"),
    Field("common", 2, Kind.TABLE, table=Convolution2DCommon),
    Field("weight", 3, Kind.BULK, "B"),
    Field("activationType", 4, Kind.SCALAR, "b", enum=FusedActivation),
    Field("multiplier", 5, Kind.SCALAR, "i"),
    Field("outMax", 6, Kind.SCALAR, "i"),
    Field("outMin", 7, Kind.SCALAR, "i"),
    Field("shift", 8, Kind.SCALAR, "i"),
    Field("biasQuantizedParam", 9, Kind.TABLE, table=QuantizedParam),
    Field("depthMultiplier", 10, Kind.SCALAR, "i"),
    Field("filterQuantizedParam", 11, Kind.TABLE, table=QuantizedParam),
    Field("inputQuantizedParam", 12, Kind.TABLE, table=QuantizedParam),
    Field("modelFormat", 13, Kind.SCALAR, "b", enum=ModeFormat),
    Field("outputQuantizedParam", 14, Kind.TABLE, table=QuantizedParam),
)
QuantizedMatMul.FIELDS = (
    Field("transposeA", 0, Kind.SCALAR, "?"),
    Field("transposeB", 1, Kind.SCALAR, "?"),
)
QuantizedAdd.FIELDS = (
    Field("activationType", 0, Kind.SCALAR, "b", enum=FusedActivation),
    Field("input1QuantizedParam", 1, Kind.TABLE, table=QuantizedParam),
    Field("input2QuantizedParam", 2, Kind.TABLE, table=QuantizedParam),
    Field("outputQuantizedParam", 3, Kind.TABLE, table=QuantizedParam),
)
QuantizedBiasAdd.FIELDS = (
    Field("bias", 0, Kind.BULK, "i"),
    Field("inputType", 1, Kind.SCALAR, "i", enum=DataType),
    Field("max", 2, Kind.SCALAR, "i"),
    Field("min", 3, Kind.SCALAR, "i"),
    Field("outputType", 4, Kind.SCALAR, "i", enum=DataType),
)
EltwiseInt8.FIELDS = (
    Field("type", 0, Kind.SCALAR, "b", enum=EltwiseType),
    Field("inputQuan0", 1, Kind.TABLE, table=QuantizedFloatParam),
    Field("inputQuan1", 2, Kind.TABLE, table=QuantizedFloatParam),
    Field("outputQuan", 3, Kind.TABLE, table=QuantizedFloatParam),
)
QuantizedConcat.FIELDS = (
    Field("activationType", 0, Kind.SCALAR, "b", enum=FusedActivation),
    Field("axis", 1, Kind.SCALAR, "i"),
    Field("inputScale", 2, Kind.SCALARS, "f"),
    Field("inputZeroPoint", 3, Kind.SCALARS, "i"),
    Field("outputQuantizedParam", 4, Kind.TABLE, table=QuantizedParam),
)
QuantizedReshape.FIELDS = (
    Field("dims", 0, Kind.SCALARS, "i"),
    Field("modelFormat", 1, Kind.SCALAR, "b", enum=ModeFormat),
)
QuantizedAvgPool.FIELDS = (
    Field("kernelX", 0, Kind.SCALAR, "i"),
    Field("kernelY", 1, Kind.SCALAR, "i"),
    Field("modelFormat", 2, Kind.SCALAR, "b", enum=ModeFormat),
    Field("outputActivationMax", 3, Kind.SCALAR, "i"),
    Field("outputActivationMin", 4, Kind.SCALAR, "i"),
    Field("padType", 5, Kind.SCALAR, "b", enum=PoolPadType),
    Field("padX", 6, Kind.SCALAR, "i"),
    Field("padY", 7, Kind.SCALAR, "i"),
    Field("strideX", 8, Kind.SCALAR, "i"),
    Field("strideY", 9, Kind.SCALAR, "i"),
    Field("type", 10, Kind.SCALAR, "i", enum=DataType),
)
QuantizedMaxPool.FIELDS = (
    Field("kernelX", 0, Kind.SCALAR, "i"),
    Field("kernelY", 1, Kind.SCALAR, "i"),
    Field("modelFormat", 2, Kind.SCALAR, "b", enum=ModeFormat),
    Field("outputActivationMax", 3, Kind.SCALAR, "i"),
    Field("outputActivationMin", 4, Kind.SCALAR, "i"),
    Field("padType", 5, Kind.SCALAR, "b", enum=PoolPadType),
    Field("padX", 6, Kind.SCALAR, "i"),
    Field("padY", 7, Kind.SCALAR, "i"),
    Field("strideX", 8, Kind.SCALAR, "i"),
    Field("strideY", 9, Kind.SCALAR, "i"),
    Field("type", 10, Kind.SCALAR, "i", enum=DataType),
)
QuantizedRelu.FIELDS = (
    Field("type", 0, Kind.SCALAR, "i", enum=DataType),
)
QuantizedRelu6.FIELDS = (
    Field("type", 0, Kind.SCALAR, "i", enum=DataType),
)
QuantizedLogistic.FIELDS = (
    Field("inputQuantizedParam", 0, Kind.TABLE, table=QuantizedParam),
    Field("outputQuantizedParam", 1, Kind.TABLE, table=QuantizedParam),
)
QuantizedSoftmax.FIELDS = (
    Field("beta", 0, Kind.SCALAR, "f"),
    Field("inputScale", 1, Kind.SCALAR, "f"),
)
LSTM.FIELDS = (
    Field("outputCount", 0, Kind.SCALAR, "i"),
    Field("weightSize", 1, Kind.SCALAR, "i"),
    Field("clippingThreshold", 2, Kind.SCALAR, "f"),
    Field("weightI", 3, Kind.TABLE, table=Blob),
    Field("weightH", 4, Kind.TABLE, table=Blob),
    Field("bias", 5, Kind.TABLE, table=Blob),
    Field("weightIQ", 6, Kind.TABLE, table=Blob),
    Field("weightIA", 7, Kind.TABLE, table=Blob),
    Field("quantScale", 8, Kind.SCALAR, "f"),
)
LSTMBlockCell.FIELDS = (
    Field("cell_clip", 0, Kind.SCALAR, "f"),
    Field("forget_bias", 1, Kind.SCALAR, "f"),
    Field("use_peephole", 2, Kind.SCALAR, "?"),
)
RNNParam.FIELDS = (
    Field("numUnits", 0, Kind.SCALAR, "i"),
    Field("isBidirectionalRNN", 1, Kind.SCALAR, "?"),
    Field("linearBeforeReset", 2, Kind.SCALAR, "?"),
    Field("keepAllOutputs", 3, Kind.SCALAR, "?"),
    Field("fwGateWeight", 4, Kind.TABLE, table=Blob),
    Field("fwGateBias", 5, Kind.TABLE, table=Blob),
    Field("fwCandidateWeight", 6, Kind.TABLE, table=Blob),
    Field("fwCandidateBias", 7, Kind.TABLE, table=Blob),
    Field("fwRecurrentBias", 8, Kind.TABLE, table=Blob),
    Field("bwGateWeight", 9, Kind.TABLE, table=Blob),
    Field("bwGateBias", 10, Kind.TABLE, table=Blob),
    Field("bwCandidateWeight", 11, Kind.TABLE, table=Blob),
    Field("bwCandidateBias", 12, Kind.TABLE, table=Blob),
    Field("bwRecurrentBias", 13, Kind.TABLE, table=Blob),
)
AttentionParam.FIELDS = (
    Field("kv_cache", 0, Kind.SCALAR, "?"),
    Field("kv_shared_layer", 1, Kind.STRING),
    Field("layer_index", 2, Kind.SCALAR, "i"),
    Field("kv_shared_layer_index", 3, Kind.SCALAR, "i"),
    Field("mhq_quant", 4, Kind.TABLES, table=TensorQuantInfo),
    Field("output_c4", 5, Kind.SCALAR, "?"),
    Field("attnScale", 6, Kind.SCALAR, "f"),
)
LinearAttentionParam.FIELDS = (
    Field("attn_type", 0, Kind.STRING),
    Field("num_k_heads", 1, Kind.SCALAR, "i"),
    Field("num_v_heads", 2, Kind.SCALAR, "i"),
    Field("head_k_dim", 3, Kind.SCALAR, "i"),
    Field("head_v_dim", 4, Kind.SCALAR, "i"),
    Field("use_qk_l2norm", 5, Kind.SCALAR, "?"),
    Field("gate_fold", 6, Kind.SCALAR, "?"),
    Field("gate_coef", 7, Kind.BULK, "f"),
    Field("gate_bias", 8, Kind.BULK, "f"),
)
FmhaV2Param.FIELDS = (
    Field("heads", 0, Kind.SCALAR, "i"),
)
FmhcaParam.FIELDS = (
    Field("heads", 0, Kind.SCALAR, "i"),
)
RoPEParam.FIELDS = (
    Field("rope_cut_head_dim", 0, Kind.SCALAR, "i"),
    Field("num_head", 1, Kind.SCALAR, "i"),
    Field("kv_num_head", 2, Kind.SCALAR, "i"),
    Field("head_dim", 3, Kind.SCALAR, "i"),
    Field("q_norm", 4, Kind.TABLE, table=LayerNorm),
    Field("k_norm", 5, Kind.TABLE, table=LayerNorm),
)
FusedLinearParam.FIELDS = (
    Field("convs", 0, Kind.TABLES, table=Convolution2D),
    Field("act_silu_mul", 1, Kind.SCALAR, "?"),
    Field("has_ln", 2, Kind.SCALAR, "?"),
    Field("ln", 3, Kind.TABLE, table=LayerNorm),
    Field("ln_fold", 4, Kind.SCALAR, "?"),
)
Blob.FIELDS = (
    Field("dims", 0, Kind.SCALARS, "i"),
    Field("dataFormat", 1, Kind.SCALAR, "b", enum=MNN_DATA_FORMAT),
    Field("dataType", 2, Kind.SCALAR, "i", enum=DataType),
    Field("uint8s", 3, Kind.BULK, "B"),
    Field("int8s", 4, Kind.BULK, "b"),
    Field("int32s", 5, Kind.BULK, "i"),
    Field("int64s", 6, Kind.BULK, "q"),
    Field("float32s", 7, Kind.BULK, "f"),
    Field("strings", 8, Kind.STRINGS),
    Field("external", 9, Kind.SCALARS, "q"),
)
ListValue.FIELDS = (
    Field("s", 0, Kind.STRINGS),
    Field("i", 1, Kind.SCALARS, "i"),
    Field("f", 2, Kind.SCALARS, "f"),
    Field("b", 3, Kind.SCALARS, "?"),
    Field("type", 4, Kind.SCALARS, "i", enum=DataType),
)
Attribute.FIELDS = (
    Field("s", 0, Kind.STRING),
    Field("i", 1, Kind.SCALAR, "i"),
    Field("b", 2, Kind.SCALAR, "?"),
    Field("key", 3, Kind.STRING, required=True),
    Field("type", 4, Kind.SCALAR, "i", enum=DataType),
    Field("f", 5, Kind.SCALAR, "f"),
    Field("tensor", 6, Kind.TABLE, table=Blob),
    Field("list", 7, Kind.TABLE, table=ListValue),
    Field("func", 8, Kind.TABLE, table=NamedAttrList),
)
NamedAttrList.FIELDS = (
    Field("name", 0, Kind.STRING),
    Field("attr", 1, Kind.TABLES, table=Attribute),
)
StringVec.FIELDS = (
    Field("data", 0, Kind.STRINGS),
)
TensorQuantInfo.FIELDS = (
    Field("scale", 0, Kind.SCALAR, "f"),
    Field("zero", 1, Kind.SCALAR, "f"),
    Field("min", 2, Kind.SCALAR, "f"),
    Field("max", 3, Kind.SCALAR, "f"),
    Field("type", 4, Kind.SCALAR, "i", enum=DataType),
)
View.FIELDS = (
    Field("offset", 0, Kind.SCALAR, "i"),
    Field("stride", 1, Kind.SCALARS, "i"),
)
Region.FIELDS = (
    Field("src", 0, Kind.TABLE, table=View),
    Field("dst", 1, Kind.TABLE, table=View),
    Field("size", 2, Kind.SCALARS, "i"),
    Field("origin", 3, Kind.SCALAR, "i"),
)
TensorDescribe.FIELDS = (
    Field("blob", 0, Kind.TABLE, table=Blob),
    Field("index", 1, Kind.SCALAR, "i"),
    Field("name", 2, Kind.STRING),
    Field("regions", 3, Kind.TABLES, table=Region),
    Field("quantInfo", 4, Kind.TABLE, table=TensorQuantInfo),
)
Pool.FIELDS = (
    Field("padX", 0, Kind.SCALAR, "i"),
    Field("padY", 1, Kind.SCALAR, "i"),
    Field("isGlobal", 2, Kind.SCALAR, "?"),
    Field("kernelX", 3, Kind.SCALAR, "i"),
    Field("kernelY", 4, Kind.SCALAR, "i"),
    Field("strideX", 5, Kind.SCALAR, "i"),
    Field("strideY", 6, Kind.SCALAR, "i"),
    Field("type", 7, Kind.SCALAR, "b", enum=PoolType),
    Field("padType", 8, Kind.SCALAR, "b", enum=PoolPadType),
    Field("dataType", 9, Kind.SCALAR, "i", enum=DataType),
    Field("ceilModel", 10, Kind.SCALAR, "?"),
    Field("pads", 11, Kind.SCALARS, "i"),
    Field("countType", 12, Kind.SCALAR, "b", enum=AvgPoolCountType),
)
Pool3D.FIELDS = (
    Field("strides", 0, Kind.SCALARS, "i"),
    Field("kernels", 1, Kind.SCALARS, "i"),
    Field("pads", 2, Kind.SCALARS, "i"),
    Field("type", 3, Kind.SCALAR, "b", enum=PoolType),
    Field("padType", 4, Kind.SCALAR, "b", enum=PoolPadType),
    Field("isGlobal", 5, Kind.SCALAR, "?"),
)
Interp.FIELDS = (
    Field("widthScale", 0, Kind.SCALAR, "f"),
    Field("heightScale", 1, Kind.SCALAR, "f"),
    Field("outputWidth", 2, Kind.SCALAR, "i"),
    Field("outputHeight", 3, Kind.SCALAR, "i"),
    Field("resizeType", 4, Kind.SCALAR, "i"),
    Field("alignCorners", 5, Kind.SCALAR, "?"),
    Field("halfPixelCenters", 6, Kind.SCALAR, "?"),
    Field("widthOffset", 7, Kind.SCALAR, "f"),
    Field("heightOffset", 8, Kind.SCALAR, "f"),
    Field("cubicCoeffA", 9, Kind.SCALAR, "f"),
    Field("ctm", 10, Kind.SCALAR, "b", enum=CoordinateTransformationMode),
    Field("depthScale", 11, Kind.SCALAR, "f"),
    Field("outputDepth", 12, Kind.SCALAR, "i"),
    Field("depthOffset", 13, Kind.SCALAR, "f"),
)
Resize.FIELDS = (
    Field("xScale", 0, Kind.SCALAR, "f"),
    Field("yScale", 1, Kind.SCALAR, "f"),
)
GridSample.FIELDS = (
    Field("mode", 0, Kind.SCALAR, "b", enum=SampleMode),
    Field("paddingMode", 1, Kind.SCALAR, "b", enum=BorderMode),
    Field("alignCorners", 2, Kind.SCALAR, "?"),
    Field("backward", 3, Kind.SCALAR, "?"),
)
CropAndResize.FIELDS = (
    Field("extrapolationValue", 0, Kind.SCALAR, "f"),
    Field("method", 1, Kind.SCALAR, "b", enum=CropAndResizeMethod),
)
RoiParameters.FIELDS = (
    Field("pooledWidth", 0, Kind.SCALAR, "i"),
    Field("pooledHeight", 1, Kind.SCALAR, "i"),
    Field("spatialScale", 2, Kind.SCALAR, "f"),
    Field("samplingRatio", 3, Kind.SCALAR, "i"),
    Field("aligned", 4, Kind.SCALAR, "?"),
    Field("poolType", 5, Kind.SCALAR, "b", enum=PoolType),
    Field("outputGrad", 6, Kind.SCALAR, "?"),
)
PriorBox.FIELDS = (
    Field("minSizes", 0, Kind.SCALARS, "f"),
    Field("maxSizes", 1, Kind.SCALARS, "f"),
    Field("aspectRatios", 2, Kind.SCALARS, "f"),
    Field("variances", 3, Kind.SCALARS, "f"),
    Field("flip", 4, Kind.SCALAR, "?"),
    Field("clip", 5, Kind.SCALAR, "?"),
    Field("imageWidth", 6, Kind.SCALAR, "i"),
    Field("imageHeight", 7, Kind.SCALAR, "i"),
    Field("stepWidth", 8, Kind.SCALAR, "i"),
    Field("stepHeight", 9, Kind.SCALAR, "i"),
    Field("offset", 10, Kind.SCALAR, "f"),
)
Proposal.FIELDS = (
    Field("featStride", 0, Kind.SCALAR, "i"),
    Field("baseSize", 1, Kind.SCALAR, "i"),
    Field("preNmsTopN", 2, Kind.SCALAR, "i"),
    Field("afterNmsTopN", 3, Kind.SCALAR, "i"),
    Field("nmsThreshold", 4, Kind.SCALAR, "f"),
    Field("minSize", 5, Kind.SCALAR, "i"),
    Field("ratios", 6, Kind.TABLE, table=Blob),
    Field("scales", 7, Kind.TABLE, table=Blob),
    Field("anchors", 8, Kind.TABLE, table=Blob),
)
DetectionOutput.FIELDS = (
    Field("classCount", 0, Kind.SCALAR, "i"),
    Field("nmsThresholdold", 1, Kind.SCALAR, "f"),
    Field("nmsTopK", 2, Kind.SCALAR, "i"),
    Field("keepTopK", 3, Kind.SCALAR, "i"),
    Field("confidenceThreshold", 4, Kind.SCALAR, "f"),
    Field("shareLocation", 5, Kind.SCALAR, "i"),
    Field("backgroundLable", 6, Kind.SCALAR, "i"),
    Field("varianceEncodedTarget", 7, Kind.SCALAR, "i"),
    Field("codeType", 8, Kind.SCALAR, "i"),
    Field("objectnessScore", 9, Kind.SCALAR, "f"),
)
DetectionPostProcessParam.FIELDS = (
    Field("maxDetections", 0, Kind.SCALAR, "i"),
    Field("maxClassesPerDetection", 1, Kind.SCALAR, "i"),
    Field("detectionsPerClass", 2, Kind.SCALAR, "i"),
    Field("nmsScoreThreshold", 3, Kind.SCALAR, "f"),
    Field("iouThreshold", 4, Kind.SCALAR, "f"),
    Field("numClasses", 5, Kind.SCALAR, "i"),
    Field("useRegularNMS", 6, Kind.SCALAR, "?"),
    Field("centerSizeEncoding", 7, Kind.SCALARS, "f"),
)
ImageProcessParam.FIELDS = (
    Field("filterType", 0, Kind.SCALAR, "b", enum=FilterType),
    Field("sourceFormat", 1, Kind.SCALAR, "i", enum=ImageFormatType),
    Field("destFormat", 2, Kind.SCALAR, "i", enum=ImageFormatType),
    Field("wrap", 3, Kind.SCALAR, "b", enum=WrapType),
    Field("mean", 4, Kind.SCALARS, "f"),
    Field("normal", 5, Kind.SCALARS, "f"),
    Field("transform", 6, Kind.SCALARS, "f"),
    Field("paddingValue", 7, Kind.SCALAR, "b"),
    Field("shape", 8, Kind.SCALARS, "i"),
    Field("outputType", 9, Kind.SCALAR, "i", enum=DataType),
    Field("draw", 10, Kind.SCALAR, "?"),
)
