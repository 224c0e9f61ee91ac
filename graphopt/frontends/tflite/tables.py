"""The tables and enums of the .tflite format.

Generated from schema/tflite/*.fbs by `python schema/generate.py`. Do not edit.
"""

from __future__ import annotations

import builtins

from graphopt.storage.payload import Payload
from graphopt.wire.flatbuf.table import Field, Kind, OpenEnum, Table


class AssociatedFileType(OpenEnum):
    """What a file in the zip after the model is for."""

    UNKNOWN = 0
    DESCRIPTIONS = 1
    TENSOR_AXIS_LABELS = 2
    TENSOR_VALUE_LABELS = 3


class DimensionType(OpenEnum):
    """How one axis of a sparse tensor is stored."""

    DENSE = 0
    SPARSE_CSR = 1


class BuiltinOperator(OpenEnum):
    """The kind of an op."""

    ADD = 0
    AVERAGE_POOL_2D = 1
    CONCATENATION = 2
    CONV_2D = 3
    DEPTHWISE_CONV_2D = 4
    DEPTH_TO_SPACE = 5
    DEQUANTIZE = 6
    EMBEDDING_LOOKUP = 7
    FLOOR = 8
    FULLY_CONNECTED = 9
    HASHTABLE_LOOKUP = 10
    L2_NORMALIZATION = 11
    L2_POOL_2D = 12
    LOCAL_RESPONSE_NORMALIZATION = 13
    LOGISTIC = 14
    LSH_PROJECTION = 15
    LSTM = 16
    MAX_POOL_2D = 17
    MUL = 18
    RELU = 19
    RELU_N1_TO_1 = 20
    RELU6 = 21
    RESHAPE = 22
    RESIZE_BILINEAR = 23
    RNN = 24
    SOFTMAX = 25
    SPACE_TO_DEPTH = 26
    SVDF = 27
    TANH = 28
    CONCAT_EMBEDDINGS = 29
    SKIP_GRAM = 30
    CALL = 31
    CUSTOM = 32
    EMBEDDING_LOOKUP_SPARSE = 33
    PAD = 34
    UNIDIRECTIONAL_SEQUENCE_RNN = 35
    GATHER = 36
    BATCH_TO_SPACE_ND = 37
    SPACE_TO_BATCH_ND = 38
    TRANSPOSE = 39
    MEAN = 40
    SUB = 41
    DIV = 42
    SQUEEZE = 43
    UNIDIRECTIONAL_SEQUENCE_LSTM = 44
    STRIDED_SLICE = 45
    BIDIRECTIONAL_SEQUENCE_RNN = 46
    EXP = 47
    TOPK_V2 = 48
    SPLIT = 49
    LOG_SOFTMAX = 50
    DELEGATE = 51
    BIDIRECTIONAL_SEQUENCE_LSTM = 52
    CAST = 53
    PRELU = 54
    MAXIMUM = 55
    ARG_MAX = 56
    MINIMUM = 57
    LESS = 58
    NEG = 59
    PADV2 = 60
    GREATER = 61
    GREATER_EQUAL = 62
    LESS_EQUAL = 63
    SELECT = 64
    SLICE = 65
    SIN = 66
    TRANSPOSE_CONV = 67
    SPARSE_TO_DENSE = 68
    TILE = 69
    EXPAND_DIMS = 70
    EQUAL = 71
    NOT_EQUAL = 72
    LOG = 73
    SUM = 74
    SQRT = 75
    RSQRT = 76
    SHAPE = 77
    POW = 78
    ARG_MIN = 79
    FAKE_QUANT = 80
    REDUCE_PROD = 81
    REDUCE_MAX = 82
    PACK = 83
    LOGICAL_OR = 84
    ONE_HOT = 85
    LOGICAL_AND = 86
    LOGICAL_NOT = 87
    UNPACK = 88
    REDUCE_MIN = 89
    FLOOR_DIV = 90
    REDUCE_ANY = 91
    SQUARE = 92
    ZEROS_LIKE = 93
    FILL = 94
    FLOOR_MOD = 95
    RANGE = 96
    RESIZE_NEAREST_NEIGHBOR = 97
    LEAKY_RELU = 98
    SQUARED_DIFFERENCE = 99
    MIRROR_PAD = 100
    ABS = 101
    SPLIT_V = 102
    UNIQUE = 103
    CEIL = 104
    REVERSE_V2 = 105
    ADD_N = 106
    GATHER_ND = 107
    COS = 108
    WHERE = 109
    RANK = 110
    ELU = 111
    REVERSE_SEQUENCE = 112
    MATRIX_DIAG = 113
    QUANTIZE = 114
    MATRIX_SET_DIAG = 115
    ROUND = 116
    HARD_SWISH = 117
    IF = 118
    WHILE = 119
    NON_MAX_SUPPRESSION_V4 = 120
    NON_MAX_SUPPRESSION_V5 = 121
    SCATTER_ND = 122
    SELECT_V2 = 123
    DENSIFY = 124
    SEGMENT_SUM = 125
    BATCH_MATMUL = 126
    PLACEHOLDER_FOR_GREATER_OP_CODES = 127
    CUMSUM = 128
    CALL_ONCE = 129
    BROADCAST_TO = 130
    RFFT2D = 131
    CONV_3D = 132
    IMAG = 133
    REAL = 134
    COMPLEX_ABS = 135
    HASHTABLE = 136
    HASHTABLE_FIND = 137
    HASHTABLE_IMPORT = 138
    HASHTABLE_SIZE = 139
    REDUCE_ALL = 140
    CONV_3D_TRANSPOSE = 141
    VAR_HANDLE = 142
    READ_VARIABLE = 143
    ASSIGN_VARIABLE = 144
    BROADCAST_ARGS = 145
    RANDOM_STANDARD_NORMAL = 146
    BUCKETIZE = 147
    RANDOM_UNIFORM = 148
    MULTINOMIAL = 149
    GELU = 150
    DYNAMIC_UPDATE_SLICE = 151
    RELU_0_TO_1 = 152
    UNSORTED_SEGMENT_PROD = 153
    UNSORTED_SEGMENT_MAX = 154
    UNSORTED_SEGMENT_SUM = 155
    ATAN2 = 156
    UNSORTED_SEGMENT_MIN = 157
    SIGN = 158
    BITCAST = 159
    BITWISE_XOR = 160
    RIGHT_SHIFT = 161
    STABLEHLO_LOGISTIC = 162
    STABLEHLO_ADD = 163
    STABLEHLO_DIVIDE = 164
    STABLEHLO_MULTIPLY = 165
    STABLEHLO_MAXIMUM = 166
    STABLEHLO_RESHAPE = 167
    STABLEHLO_CLAMP = 168
    STABLEHLO_CONCATENATE = 169
    STABLEHLO_BROADCAST_IN_DIM = 170
    STABLEHLO_CONVOLUTION = 171
    STABLEHLO_SLICE = 172
    STABLEHLO_CUSTOM_CALL = 173
    STABLEHLO_REDUCE = 174
    STABLEHLO_ABS = 175
    STABLEHLO_AND = 176
    STABLEHLO_COSINE = 177
    STABLEHLO_EXPONENTIAL = 178
    STABLEHLO_FLOOR = 179
    STABLEHLO_LOG = 180
    STABLEHLO_MINIMUM = 181
    STABLEHLO_NEGATE = 182
    STABLEHLO_OR = 183
    STABLEHLO_POWER = 184
    STABLEHLO_REMAINDER = 185
    STABLEHLO_RSQRT = 186
    STABLEHLO_SELECT = 187
    STABLEHLO_SUBTRACT = 188
    STABLEHLO_TANH = 189
    STABLEHLO_SCATTER = 190
    STABLEHLO_COMPARE = 191
    STABLEHLO_CONVERT = 192
    STABLEHLO_DYNAMIC_SLICE = 193
    STABLEHLO_DYNAMIC_UPDATE_SLICE = 194
    STABLEHLO_PAD = 195
    STABLEHLO_IOTA = 196
    STABLEHLO_DOT_GENERAL = 197
    STABLEHLO_REDUCE_WINDOW = 198
    STABLEHLO_SORT = 199
    STABLEHLO_WHILE = 200
    STABLEHLO_GATHER = 201
    STABLEHLO_TRANSPOSE = 202
    DILATE = 203
    STABLEHLO_RNG_BIT_GENERATOR = 204
    REDUCE_WINDOW = 205
    STABLEHLO_COMPOSITE = 206
    STABLEHLO_SHIFT_LEFT = 207
    STABLEHLO_CBRT = 208
    STABLEHLO_CASE = 209


class TensorType(OpenEnum):
    """The type of a tensor's elements."""

    FLOAT32 = 0
    FLOAT16 = 1
    INT32 = 2
    UINT8 = 3
    INT64 = 4
    STRING = 5
    BOOL = 6
    INT16 = 7
    COMPLEX64 = 8
    INT8 = 9
    FLOAT64 = 10
    COMPLEX128 = 11
    UINT64 = 12
    RESOURCE = 13
    VARIANT = 14
    UINT32 = 15
    UINT16 = 16
    INT4 = 17
    BFLOAT16 = 18
    INT2 = 19
    UINT4 = 20
    FLOAT8_E4M3FN = 21
    FLOAT8_E5M2 = 22


class Padding(OpenEnum):
    """SAME pads so that a stride of 1 keeps the size. An odd pixel goes at the end."""

    SAME = 0
    VALID = 1


class ActivationFunctionType(OpenEnum):
    """What an op applies to its result."""

    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3
    TANH = 4
    SIGN_BIT = 5


class MirrorPadMode(OpenEnum):
    """SYMMETRIC repeats the edge, and REFLECT does not."""

    REFLECT = 0
    SYMMETRIC = 1


class AssociatedFile(Table):
    """A file in the zip after the model."""

    name: str | None = None
    type: AssociatedFileType = AssociatedFileType.UNKNOWN


class NormalizationOptions(Table):
    """The model takes (value - mean) / std. Each has one number, or one for each channel."""

    mean: builtins.list[float] | None = None
    std: builtins.list[float] | None = None


class ProcessUnit(Table):
    """A step before or after the model."""

    options: Table | None = None


class TensorMetadata(Table):
    """About one input or output."""

    process_units: builtins.list[ProcessUnit] | None = None
    associated_files: builtins.list[AssociatedFile] | None = None


class SubGraphMetadata(Table):
    """About the inputs and outputs of a graph, in their order."""

    input_tensor_metadata: builtins.list[TensorMetadata] | None = None
    output_tensor_metadata: builtins.list[TensorMetadata] | None = None


class ModelMetadata(Table):
    """The root."""

    subgraph_metadata: builtins.list[SubGraphMetadata] | None = None


class QuantizationParameters(Table):
    """real = (stored - zero_point) * scale. Several scales lie along `quantized_dimension`."""

    scale: builtins.list[float] | None = None
    zero_point: builtins.list[int] | None = None
    details_type: int = 0
    quantized_dimension: int = 0


class Int32Vector(Table):
    """Indices of four bytes."""

    values: Payload | None = None


class Uint16Vector(Table):
    """Indices of two bytes."""

    values: Payload | None = None


class Uint8Vector(Table):
    """Indices of one byte."""

    values: Payload | None = None


class DimensionMetadata(Table):
    """One axis of a sparse tensor. A compressed one has a run of `array_indices` for each place in the axes before it."""

    format: DimensionType = DimensionType.DENSE
    dense_size: int = 0
    array_segments: Table | None = None
    array_indices: Table | None = None


class SparsityParameters(Table):
    """The axes of a sparse tensor, in stored order. Those past its rank lie inside a block, along the axes in `block_map`."""

    traversal_order: builtins.list[int] | None = None
    block_map: builtins.list[int] | None = None
    dim_metadata: builtins.list[DimensionMetadata] | None = None


class TensorDef(Table):
    """A tensor. It is a constant if its buffer has bytes. `shape_signature` has -1 for each dynamic dimension."""

    shape: builtins.list[int] | None = None
    type: TensorType = TensorType.FLOAT32
    buffer: int = 0
    name: str | None = None
    quantization: QuantizationParameters | None = None
    is_variable: bool = False
    sparsity: SparsityParameters | None = None
    shape_signature: builtins.list[int] | None = None
    has_rank: bool = False
    external_buffer: int = 0


class OperatorCode(Table):
    """A kind of op. Its number is the larger of the two codes."""

    deprecated_builtin_code: int = 0
    custom_code: str | None = None
    version: int = 1
    builtin_code: BuiltinOperator = BuiltinOperator.ADD


class Operator(Table):
    """An op. An input of -1 is an optional one that is absent."""

    opcode_index: int = 0
    inputs: builtins.list[int] | None = None
    outputs: builtins.list[int] | None = None
    builtin_options: Table | None = None
    custom_options: Payload | None = None
    intermediates: builtins.list[int] | None = None
    large_custom_options_offset: int = 0
    large_custom_options_size: int = 0
    builtin_options_2: Table | None = None


class SubGraph(Table):
    """A graph, with its ops in the order in which they run."""

    tensors: builtins.list[TensorDef] | None = None
    inputs: builtins.list[int] | None = None
    outputs: builtins.list[int] | None = None
    operators: builtins.list[Operator] | None = None
    name: str | None = None


class Buffer(Table):
    """Bytes. If `offset` is above 1 they lie past the flatbuffer, counted from the start of the file."""

    data: Payload | None = None
    offset: int = 0
    size: int = 0


class Metadata(Table):
    """A named buffer."""

    name: str | None = None
    buffer: int = 0


class TensorMap(Table):
    """The name that a signature gives to a tensor."""

    name: str | None = None
    tensor_index: int = 0


class SignatureDef(Table):
    """An entry point of the model."""

    inputs: builtins.list[TensorMap] | None = None
    outputs: builtins.list[TensorMap] | None = None
    signature_key: str | None = None
    subgraph_index: int = 0


class Model(Table):
    """The root. The first subgraph is the main one."""

    version: int = 0
    operator_codes: builtins.list[OperatorCode] | None = None
    subgraphs: builtins.list[SubGraph] | None = None
    description: str | None = None
    buffers: builtins.list[Buffer] | None = None
    metadata: builtins.list[Metadata] | None = None
    signature_defs: builtins.list[SignatureDef] | None = None


class Conv2DOptions(Table):
    """Of CONV_2D."""

    padding: Padding = Padding.SAME
    stride_w: int = 0
    stride_h: int = 0
    fused_activation_function: ActivationFunctionType = ActivationFunctionType.NONE
    dilation_w_factor: int = 1
    dilation_h_factor: int = 1
    quantized_bias_type: TensorType = TensorType.FLOAT32


class DepthwiseConv2DOptions(Table):
    """Of DEPTHWISE_CONV_2D."""

    padding: Padding = Padding.SAME
    stride_w: int = 0
    stride_h: int = 0
    depth_multiplier: int = 0
    fused_activation_function: ActivationFunctionType = ActivationFunctionType.NONE
    dilation_w_factor: int = 1
    dilation_h_factor: int = 1


class Pool2DOptions(Table):
    """Of the pools."""

    padding: Padding = Padding.SAME
    stride_w: int = 0
    stride_h: int = 0
    filter_width: int = 0
    filter_height: int = 0
    fused_activation_function: ActivationFunctionType = ActivationFunctionType.NONE


class SVDFOptions(Table):
    """Of SVDF."""

    rank: int = 0
    fused_activation_function: ActivationFunctionType = ActivationFunctionType.NONE
    asymmetric_quantize_inputs: bool = False


class RNNOptions(Table):
    """Of RNN."""

    fused_activation_function: ActivationFunctionType = ActivationFunctionType.NONE
    asymmetric_quantize_inputs: bool = False


class FullyConnectedOptions(Table):
    """Of FULLY_CONNECTED."""

    fused_activation_function: ActivationFunctionType = ActivationFunctionType.NONE
    weights_format: int = 0
    keep_num_dims: bool = False
    asymmetric_quantize_inputs: bool = False
    quantized_bias_type: TensorType = TensorType.FLOAT32


class SoftmaxOptions(Table):
    """Of SOFTMAX."""

    beta: float = 0.0


class ConcatenationOptions(Table):
    """Of CONCATENATION."""

    axis: int = 0
    fused_activation_function: ActivationFunctionType = ActivationFunctionType.NONE


class AddOptions(Table):
    """Of ADD."""

    fused_activation_function: ActivationFunctionType = ActivationFunctionType.NONE
    pot_scale_int16: bool = True


class L2NormOptions(Table):
    """Of L2_NORMALIZATION."""

    fused_activation_function: ActivationFunctionType = ActivationFunctionType.NONE


class LocalResponseNormalizationOptions(Table):
    """Of LOCAL_RESPONSE_NORMALIZATION."""

    radius: int = 0
    bias: float = 0.0
    alpha: float = 0.0
    beta: float = 0.0


class LSTMOptions(Table):
    """Of LSTM."""

    fused_activation_function: ActivationFunctionType = ActivationFunctionType.NONE
    cell_clip: float = 0.0
    proj_clip: float = 0.0
    kernel_type: int = 0
    asymmetric_quantize_inputs: bool = False


class ResizeBilinearOptions(Table):
    """Of RESIZE_BILINEAR."""

    align_corners: bool = False
    half_pixel_centers: bool = False


class ReshapeOptions(Table):
    """Of RESHAPE."""

    new_shape: builtins.list[int] | None = None


class SpaceToDepthOptions(Table):
    """Of SPACE_TO_DEPTH."""

    block_size: int = 0


class MulOptions(Table):
    """Of MUL."""

    fused_activation_function: ActivationFunctionType = ActivationFunctionType.NONE


class GatherOptions(Table):
    """Of GATHER."""

    axis: int = 0
    batch_dims: int = 0


class ReducerOptions(Table):
    """Of the reductions."""

    keep_dims: bool = False


class SubOptions(Table):
    """Of SUB."""

    fused_activation_function: ActivationFunctionType = ActivationFunctionType.NONE
    pot_scale_int16: bool = True


class DivOptions(Table):
    """Of DIV."""

    fused_activation_function: ActivationFunctionType = ActivationFunctionType.NONE


class SqueezeOptions(Table):
    """Of SQUEEZE."""

    squeeze_dims: builtins.list[int] | None = None


class SequenceRNNOptions(Table):
    """Of UNIDIRECTIONAL_SEQUENCE_RNN."""

    time_major: bool = False
    fused_activation_function: ActivationFunctionType = ActivationFunctionType.NONE
    asymmetric_quantize_inputs: bool = False


class StridedSliceOptions(Table):
    """Of STRIDED_SLICE."""

    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0
    offset: bool = False


class SplitOptions(Table):
    """Of SPLIT."""

    num_splits: int = 0


class CastOptions(Table):
    """Of CAST."""

    in_data_type: TensorType = TensorType.FLOAT32
    out_data_type: TensorType = TensorType.FLOAT32


class ArgMaxOptions(Table):
    """Of ARG_MAX."""

    output_type: TensorType = TensorType.FLOAT32


class TransposeConvOptions(Table):
    """Of TRANSPOSE_CONV."""

    padding: Padding = Padding.SAME
    stride_w: int = 0
    stride_h: int = 0
    fused_activation_function: ActivationFunctionType = ActivationFunctionType.NONE
    quantized_bias_type: TensorType = TensorType.FLOAT32


class SparseToDenseOptions(Table):
    """Of SPARSE_TO_DENSE."""

    validate_indices: bool = False


class ShapeOptions(Table):
    """Of SHAPE."""

    out_type: TensorType = TensorType.FLOAT32


class ArgMinOptions(Table):
    """Of ARG_MIN."""

    output_type: TensorType = TensorType.FLOAT32


class FakeQuantOptions(Table):
    """Of FAKE_QUANT."""

    min: float = 0.0
    max: float = 0.0
    num_bits: int = 0
    narrow_range: bool = False


class PackOptions(Table):
    """Of PACK."""

    values_count: int = 0
    axis: int = 0


class OneHotOptions(Table):
    """Of ONE_HOT."""

    axis: int = 0


class UnpackOptions(Table):
    """Of UNPACK."""

    num: int = 0
    axis: int = 0


class BidirectionalSequenceLSTMOptions(Table):
    """Of BIDIRECTIONAL_SEQUENCE_LSTM."""

    fused_activation_function: ActivationFunctionType = ActivationFunctionType.NONE
    cell_clip: float = 0.0
    proj_clip: float = 0.0
    merge_outputs: bool = False
    time_major: bool = True
    asymmetric_quantize_inputs: bool = False


class UnidirectionalSequenceLSTMOptions(Table):
    """Of UNIDIRECTIONAL_SEQUENCE_LSTM."""

    fused_activation_function: ActivationFunctionType = ActivationFunctionType.NONE
    cell_clip: float = 0.0
    proj_clip: float = 0.0
    time_major: bool = False
    asymmetric_quantize_inputs: bool = False
    diagonal_recurrent_tensors: bool = False


class ResizeNearestNeighborOptions(Table):
    """Of RESIZE_NEAREST_NEIGHBOR."""

    align_corners: bool = False
    half_pixel_centers: bool = False


class LeakyReluOptions(Table):
    """Of LEAKY_RELU."""

    alpha: float = 0.0


class MirrorPadOptions(Table):
    """Of MIRROR_PAD."""

    mode: MirrorPadMode = MirrorPadMode.REFLECT


class SplitVOptions(Table):
    """Of SPLIT_V."""

    num_splits: int = 0


class ReverseSequenceOptions(Table):
    """Of REVERSE_SEQUENCE."""

    seq_dim: int = 0
    batch_dim: int = 0


class IfOptions(Table):
    """Of IF."""

    then_subgraph_index: int = 0
    else_subgraph_index: int = 0


class WhileOptions(Table):
    """Of WHILE."""

    cond_subgraph_index: int = 0
    body_subgraph_index: int = 0


class DepthToSpaceOptions(Table):
    """Of DEPTH_TO_SPACE."""

    block_size: int = 0


class BatchMatMulOptions(Table):
    """Of BATCH_MATMUL."""

    adj_x: bool = False
    adj_y: bool = False
    asymmetric_quantize_inputs: bool = False


class CumsumOptions(Table):
    """Of CUMSUM."""

    exclusive: bool = False
    reverse: bool = False


class CallOnceOptions(Table):
    """Of CALL_ONCE."""

    init_subgraph_index: int = 0


class Conv3DOptions(Table):
    """Of CONV_3D and CONV_3D_TRANSPOSE."""

    padding: Padding = Padding.SAME
    stride_d: int = 0
    stride_w: int = 0
    stride_h: int = 0
    fused_activation_function: ActivationFunctionType = ActivationFunctionType.NONE
    dilation_d_factor: int = 1
    dilation_w_factor: int = 1
    dilation_h_factor: int = 1


class VarHandleOptions(Table):
    """Of VAR_HANDLE."""

    container: str | None = None
    shared_name: str | None = None


class BucketizeOptions(Table):
    """Of BUCKETIZE."""

    boundaries: builtins.list[float] | None = None


class GeluOptions(Table):
    """Of GELU."""

    approximate: bool = False


class StableHLOCompositeOptions(Table):
    """Of STABLEHLO_COMPOSITE, which names a subgraph that computes it."""

    name: str | None = None
    decomposition_subgraph_index: int = 0
    composite_attributes: Payload | None = None
    composite_attributes_format: int = 0
    version: int = 0


ProcessUnitOptions: dict[int, type[Table]] = {
    1: NormalizationOptions,
}


SparseIndexVector: dict[int, type[Table]] = {
    1: Int32Vector,
    2: Uint16Vector,
    3: Uint8Vector,
}


BuiltinOptions: dict[int, type[Table]] = {
    1: Conv2DOptions,
    2: DepthwiseConv2DOptions,
    5: Pool2DOptions,
    6: SVDFOptions,
    7: RNNOptions,
    8: FullyConnectedOptions,
    9: SoftmaxOptions,
    10: ConcatenationOptions,
    11: AddOptions,
    12: L2NormOptions,
    13: LocalResponseNormalizationOptions,
    14: LSTMOptions,
    15: ResizeBilinearOptions,
    17: ReshapeOptions,
    19: SpaceToDepthOptions,
    21: MulOptions,
    23: GatherOptions,
    27: ReducerOptions,
    28: SubOptions,
    29: DivOptions,
    30: SqueezeOptions,
    31: SequenceRNNOptions,
    32: StridedSliceOptions,
    35: SplitOptions,
    37: CastOptions,
    40: ArgMaxOptions,
    49: TransposeConvOptions,
    50: SparseToDenseOptions,
    55: ShapeOptions,
    57: ArgMinOptions,
    58: FakeQuantOptions,
    59: PackOptions,
    61: OneHotOptions,
    64: UnpackOptions,
    69: BidirectionalSequenceLSTMOptions,
    71: UnidirectionalSequenceLSTMOptions,
    74: ResizeNearestNeighborOptions,
    75: LeakyReluOptions,
    77: MirrorPadOptions,
    79: SplitVOptions,
    87: ReverseSequenceOptions,
    92: IfOptions,
    93: WhileOptions,
    94: DepthToSpaceOptions,
    101: BatchMatMulOptions,
    102: CumsumOptions,
    103: CallOnceOptions,
    106: Conv3DOptions,
    111: VarHandleOptions,
    115: BucketizeOptions,
    116: GeluOptions,
}


BuiltinOptions2: dict[int, type[Table]] = {
    21: StableHLOCompositeOptions,
}


AssociatedFile.FIELDS = (
    Field("name", 0, Kind.STRING),
    Field("type", 2, Kind.SCALAR, "b", enum=AssociatedFileType),
)
NormalizationOptions.FIELDS = (
    Field("mean", 0, Kind.SCALARS, "f"),
    Field("std", 1, Kind.SCALARS, "f"),
)
ProcessUnit.FIELDS = (
    Field("options", 1, Kind.UNION, members=ProcessUnitOptions),
)
TensorMetadata.FIELDS = (
    Field("process_units", 4, Kind.TABLES, table=ProcessUnit),
    Field("associated_files", 6, Kind.TABLES, table=AssociatedFile),
)
SubGraphMetadata.FIELDS = (
    Field("input_tensor_metadata", 2, Kind.TABLES, table=TensorMetadata),
    Field("output_tensor_metadata", 3, Kind.TABLES, table=TensorMetadata),
)
ModelMetadata.FIELDS = (
    Field("subgraph_metadata", 3, Kind.TABLES, table=SubGraphMetadata),
)
QuantizationParameters.FIELDS = (
    Field("scale", 2, Kind.SCALARS, "f"),
    Field("zero_point", 3, Kind.SCALARS, "q"),
    Field("details_type", 4, Kind.SCALAR, "B"),
    Field("quantized_dimension", 6, Kind.SCALAR, "i"),
)
Int32Vector.FIELDS = (
    Field("values", 0, Kind.BULK, "i"),
)
Uint16Vector.FIELDS = (
    Field("values", 0, Kind.BULK, "H"),
)
Uint8Vector.FIELDS = (
    Field("values", 0, Kind.BULK, "B"),
)
DimensionMetadata.FIELDS = (
    Field("format", 0, Kind.SCALAR, "b", enum=DimensionType),
    Field("dense_size", 1, Kind.SCALAR, "i"),
    Field("array_segments", 3, Kind.UNION, members=SparseIndexVector),
    Field("array_indices", 5, Kind.UNION, members=SparseIndexVector),
)
SparsityParameters.FIELDS = (
    Field("traversal_order", 0, Kind.SCALARS, "i"),
    Field("block_map", 1, Kind.SCALARS, "i"),
    Field("dim_metadata", 2, Kind.TABLES, table=DimensionMetadata),
)
TensorDef.FIELDS = (
    Field("shape", 0, Kind.SCALARS, "i"),
    Field("type", 1, Kind.SCALAR, "b", enum=TensorType),
    Field("buffer", 2, Kind.SCALAR, "I"),
    Field("name", 3, Kind.STRING),
    Field("quantization", 4, Kind.TABLE, table=QuantizationParameters),
    Field("is_variable", 5, Kind.SCALAR, "?"),
    Field("sparsity", 6, Kind.TABLE, table=SparsityParameters),
    Field("shape_signature", 7, Kind.SCALARS, "i"),
    Field("has_rank", 8, Kind.SCALAR, "?"),
    Field("external_buffer", 10, Kind.SCALAR, "I"),
)
OperatorCode.FIELDS = (
    Field("deprecated_builtin_code", 0, Kind.SCALAR, "b"),
    Field("custom_code", 1, Kind.STRING),
    Field("version", 2, Kind.SCALAR, "i"),
    Field("builtin_code", 3, Kind.SCALAR, "i", enum=BuiltinOperator),
)
Operator.FIELDS = (
    Field("opcode_index", 0, Kind.SCALAR, "I"),
    Field("inputs", 1, Kind.SCALARS, "i"),
    Field("outputs", 2, Kind.SCALARS, "i"),
    Field("builtin_options", 4, Kind.UNION, members=BuiltinOptions),
    Field("custom_options", 5, Kind.BULK, "B"),
    Field("intermediates", 8, Kind.SCALARS, "i"),
    Field("large_custom_options_offset", 9, Kind.SCALAR, "Q"),
    Field("large_custom_options_size", 10, Kind.SCALAR, "Q"),
    Field("builtin_options_2", 12, Kind.UNION, members=BuiltinOptions2),
)
SubGraph.FIELDS = (
    Field("tensors", 0, Kind.TABLES, table=TensorDef),
    Field("inputs", 1, Kind.SCALARS, "i"),
    Field("outputs", 2, Kind.SCALARS, "i"),
    Field("operators", 3, Kind.TABLES, table=Operator),
    Field("name", 4, Kind.STRING),
)
Buffer.FIELDS = (
    Field("data", 0, Kind.BULK, "B"),
    Field("offset", 1, Kind.SCALAR, "Q"),
    Field("size", 2, Kind.SCALAR, "Q"),
)
Metadata.FIELDS = (
    Field("name", 0, Kind.STRING),
    Field("buffer", 1, Kind.SCALAR, "I"),
)
TensorMap.FIELDS = (
    Field("name", 0, Kind.STRING),
    Field("tensor_index", 1, Kind.SCALAR, "I"),
)
SignatureDef.FIELDS = (
    Field("inputs", 0, Kind.TABLES, table=TensorMap),
    Field("outputs", 1, Kind.TABLES, table=TensorMap),
    Field("signature_key", 2, Kind.STRING),
    Field("subgraph_index", 4, Kind.SCALAR, "I"),
)
Model.FIELDS = (
    Field("version", 0, Kind.SCALAR, "I"),
    Field("operator_codes", 1, Kind.TABLES, table=OperatorCode),
    Field("subgraphs", 2, Kind.TABLES, table=SubGraph),
    Field("description", 3, Kind.STRING),
    Field("buffers", 4, Kind.TABLES, table=Buffer),
    Field("metadata", 6, Kind.TABLES, table=Metadata),
    Field("signature_defs", 7, Kind.TABLES, table=SignatureDef),
)
Conv2DOptions.FIELDS = (
    Field("padding", 0, Kind.SCALAR, "b", enum=Padding),
    Field("stride_w", 1, Kind.SCALAR, "i"),
    Field("stride_h", 2, Kind.SCALAR, "i"),
    Field("fused_activation_function", 3, Kind.SCALAR, "b", enum=ActivationFunctionType),
    Field("dilation_w_factor", 4, Kind.SCALAR, "i"),
    Field("dilation_h_factor", 5, Kind.SCALAR, "i"),
    Field("quantized_bias_type", 6, Kind.SCALAR, "b", enum=TensorType),
)
DepthwiseConv2DOptions.FIELDS = (
    Field("padding", 0, Kind.SCALAR, "b", enum=Padding),
    Field("stride_w", 1, Kind.SCALAR, "i"),
    Field("stride_h", 2, Kind.SCALAR, "i"),
    Field("depth_multiplier", 3, Kind.SCALAR, "i"),
    Field("fused_activation_function", 4, Kind.SCALAR, "b", enum=ActivationFunctionType),
    Field("dilation_w_factor", 5, Kind.SCALAR, "i"),
    Field("dilation_h_factor", 6, Kind.SCALAR, "i"),
)
Pool2DOptions.FIELDS = (
    Field("padding", 0, Kind.SCALAR, "b", enum=Padding),
    Field("stride_w", 1, Kind.SCALAR, "i"),
    Field("stride_h", 2, Kind.SCALAR, "i"),
    Field("filter_width", 3, Kind.SCALAR, "i"),
    Field("filter_height", 4, Kind.SCALAR, "i"),
    Field("fused_activation_function", 5, Kind.SCALAR, "b", enum=ActivationFunctionType),
)
SVDFOptions.FIELDS = (
    Field("rank", 0, Kind.SCALAR, "i"),
    Field("fused_activation_function", 1, Kind.SCALAR, "b", enum=ActivationFunctionType),
    Field("asymmetric_quantize_inputs", 2, Kind.SCALAR, "?"),
)
RNNOptions.FIELDS = (
    Field("fused_activation_function", 0, Kind.SCALAR, "b", enum=ActivationFunctionType),
    Field("asymmetric_quantize_inputs", 1, Kind.SCALAR, "?"),
)
FullyConnectedOptions.FIELDS = (
    Field("fused_activation_function", 0, Kind.SCALAR, "b", enum=ActivationFunctionType),
    Field("weights_format", 1, Kind.SCALAR, "b"),
    Field("keep_num_dims", 2, Kind.SCALAR, "?"),
    Field("asymmetric_quantize_inputs", 3, Kind.SCALAR, "?"),
    Field("quantized_bias_type", 4, Kind.SCALAR, "b", enum=TensorType),
)
SoftmaxOptions.FIELDS = (
    Field("beta", 0, Kind.SCALAR, "f"),
)
ConcatenationOptions.FIELDS = (
    Field("axis", 0, Kind.SCALAR, "i"),
    Field("fused_activation_function", 1, Kind.SCALAR, "b", enum=ActivationFunctionType),
)
AddOptions.FIELDS = (
    Field("fused_activation_function", 0, Kind.SCALAR, "b", enum=ActivationFunctionType),
    Field("pot_scale_int16", 1, Kind.SCALAR, "?"),
)
L2NormOptions.FIELDS = (
    Field("fused_activation_function", 0, Kind.SCALAR, "b", enum=ActivationFunctionType),
)
LocalResponseNormalizationOptions.FIELDS = (
    Field("radius", 0, Kind.SCALAR, "i"),
    Field("bias", 1, Kind.SCALAR, "f"),
    Field("alpha", 2, Kind.SCALAR, "f"),
    Field("beta", 3, Kind.SCALAR, "f"),
)
LSTMOptions.FIELDS = (
    Field("fused_activation_function", 0, Kind.SCALAR, "b", enum=ActivationFunctionType),
    Field("cell_clip", 1, Kind.SCALAR, "f"),
    Field("proj_clip", 2, Kind.SCALAR, "f"),
    Field("kernel_type", 3, Kind.SCALAR, "b"),
    Field("asymmetric_quantize_inputs", 4, Kind.SCALAR, "?"),
)
ResizeBilinearOptions.FIELDS = (
    Field("align_corners", 2, Kind.SCALAR, "?"),
    Field("half_pixel_centers", 3, Kind.SCALAR, "?"),
)
ReshapeOptions.FIELDS = (
    Field("new_shape", 0, Kind.SCALARS, "i"),
)
SpaceToDepthOptions.FIELDS = (
    Field("block_size", 0, Kind.SCALAR, "i"),
)
MulOptions.FIELDS = (
    Field("fused_activation_function", 0, Kind.SCALAR, "b", enum=ActivationFunctionType),
)
GatherOptions.FIELDS = (
    Field("axis", 0, Kind.SCALAR, "i"),
    Field("batch_dims", 1, Kind.SCALAR, "i"),
)
ReducerOptions.FIELDS = (
    Field("keep_dims", 0, Kind.SCALAR, "?"),
)
SubOptions.FIELDS = (
    Field("fused_activation_function", 0, Kind.SCALAR, "b", enum=ActivationFunctionType),
    Field("pot_scale_int16", 1, Kind.SCALAR, "?"),
)
DivOptions.FIELDS = (
    Field("fused_activation_function", 0, Kind.SCALAR, "b", enum=ActivationFunctionType),
)
SqueezeOptions.FIELDS = (
    Field("squeeze_dims", 0, Kind.SCALARS, "i"),
)
SequenceRNNOptions.FIELDS = (
    Field("time_major", 0, Kind.SCALAR, "?"),
    Field("fused_activation_function", 1, Kind.SCALAR, "b", enum=ActivationFunctionType),
    Field("asymmetric_quantize_inputs", 2, Kind.SCALAR, "?"),
)
StridedSliceOptions.FIELDS = (
    Field("begin_mask", 0, Kind.SCALAR, "i"),
    Field("end_mask", 1, Kind.SCALAR, "i"),
    Field("ellipsis_mask", 2, Kind.SCALAR, "i"),
    Field("new_axis_mask", 3, Kind.SCALAR, "i"),
    Field("shrink_axis_mask", 4, Kind.SCALAR, "i"),
    Field("offset", 5, Kind.SCALAR, "?"),
)
SplitOptions.FIELDS = (
    Field("num_splits", 0, Kind.SCALAR, "i"),
)
CastOptions.FIELDS = (
    Field("in_data_type", 0, Kind.SCALAR, "b", enum=TensorType),
    Field("out_data_type", 1, Kind.SCALAR, "b", enum=TensorType),
)
ArgMaxOptions.FIELDS = (
    Field("output_type", 0, Kind.SCALAR, "b", enum=TensorType),
)
TransposeConvOptions.FIELDS = (
    Field("padding", 0, Kind.SCALAR, "b", enum=Padding),
    Field("stride_w", 1, Kind.SCALAR, "i"),
    Field("stride_h", 2, Kind.SCALAR, "i"),
    Field("fused_activation_function", 3, Kind.SCALAR, "b", enum=ActivationFunctionType),
    Field("quantized_bias_type", 4, Kind.SCALAR, "b", enum=TensorType),
)
SparseToDenseOptions.FIELDS = (
    Field("validate_indices", 0, Kind.SCALAR, "?"),
)
ShapeOptions.FIELDS = (
    Field("out_type", 0, Kind.SCALAR, "b", enum=TensorType),
)
ArgMinOptions.FIELDS = (
    Field("output_type", 0, Kind.SCALAR, "b", enum=TensorType),
)
FakeQuantOptions.FIELDS = (
    Field("min", 0, Kind.SCALAR, "f"),
    Field("max", 1, Kind.SCALAR, "f"),
    Field("num_bits", 2, Kind.SCALAR, "i"),
    Field("narrow_range", 3, Kind.SCALAR, "?"),
)
PackOptions.FIELDS = (
    Field("values_count", 0, Kind.SCALAR, "i"),
    Field("axis", 1, Kind.SCALAR, "i"),
)
OneHotOptions.FIELDS = (
    Field("axis", 0, Kind.SCALAR, "i"),
)
UnpackOptions.FIELDS = (
    Field("num", 0, Kind.SCALAR, "i"),
    Field("axis", 1, Kind.SCALAR, "i"),
)
BidirectionalSequenceLSTMOptions.FIELDS = (
    Field("fused_activation_function", 0, Kind.SCALAR, "b", enum=ActivationFunctionType),
    Field("cell_clip", 1, Kind.SCALAR, "f"),
    Field("proj_clip", 2, Kind.SCALAR, "f"),
    Field("merge_outputs", 3, Kind.SCALAR, "?"),
    Field("time_major", 4, Kind.SCALAR, "?"),
    Field("asymmetric_quantize_inputs", 5, Kind.SCALAR, "?"),
)
UnidirectionalSequenceLSTMOptions.FIELDS = (
    Field("fused_activation_function", 0, Kind.SCALAR, "b", enum=ActivationFunctionType),
    Field("cell_clip", 1, Kind.SCALAR, "f"),
    Field("proj_clip", 2, Kind.SCALAR, "f"),
    Field("time_major", 3, Kind.SCALAR, "?"),
    Field("asymmetric_quantize_inputs", 4, Kind.SCALAR, "?"),
    Field("diagonal_recurrent_tensors", 5, Kind.SCALAR, "?"),
)
ResizeNearestNeighborOptions.FIELDS = (
    Field("align_corners", 0, Kind.SCALAR, "?"),
    Field("half_pixel_centers", 1, Kind.SCALAR, "?"),
)
LeakyReluOptions.FIELDS = (
    Field("alpha", 0, Kind.SCALAR, "f"),
)
MirrorPadOptions.FIELDS = (
    Field("mode", 0, Kind.SCALAR, "b", enum=MirrorPadMode),
)
SplitVOptions.FIELDS = (
    Field("num_splits", 0, Kind.SCALAR, "i"),
)
ReverseSequenceOptions.FIELDS = (
    Field("seq_dim", 0, Kind.SCALAR, "i"),
    Field("batch_dim", 1, Kind.SCALAR, "i"),
)
IfOptions.FIELDS = (
    Field("then_subgraph_index", 0, Kind.SCALAR, "i"),
    Field("else_subgraph_index", 1, Kind.SCALAR, "i"),
)
WhileOptions.FIELDS = (
    Field("cond_subgraph_index", 0, Kind.SCALAR, "i"),
    Field("body_subgraph_index", 1, Kind.SCALAR, "i"),
)
DepthToSpaceOptions.FIELDS = (
    Field("block_size", 0, Kind.SCALAR, "i"),
)
BatchMatMulOptions.FIELDS = (
    Field("adj_x", 0, Kind.SCALAR, "?"),
    Field("adj_y", 1, Kind.SCALAR, "?"),
    Field("asymmetric_quantize_inputs", 2, Kind.SCALAR, "?"),
)
CumsumOptions.FIELDS = (
    Field("exclusive", 0, Kind.SCALAR, "?"),
    Field("reverse", 1, Kind.SCALAR, "?"),
)
CallOnceOptions.FIELDS = (
    Field("init_subgraph_index", 0, Kind.SCALAR, "i"),
)
Conv3DOptions.FIELDS = (
    Field("padding", 0, Kind.SCALAR, "b", enum=Padding),
    Field("stride_d", 1, Kind.SCALAR, "i"),
    Field("stride_w", 2, Kind.SCALAR, "i"),
    Field("stride_h", 3, Kind.SCALAR, "i"),
    Field("fused_activation_function", 4, Kind.SCALAR, "b", enum=ActivationFunctionType),
    Field("dilation_d_factor", 5, Kind.SCALAR, "i"),
    Field("dilation_w_factor", 6, Kind.SCALAR, "i"),
    Field("dilation_h_factor", 7, Kind.SCALAR, "i"),
)
VarHandleOptions.FIELDS = (
    Field("container", 0, Kind.STRING),
    Field("shared_name", 1, Kind.STRING),
)
BucketizeOptions.FIELDS = (
    Field("boundaries", 0, Kind.SCALARS, "f"),
)
GeluOptions.FIELDS = (
    Field("approximate", 0, Kind.SCALAR, "?"),
)
StableHLOCompositeOptions.FIELDS = (
    Field("name", 0, Kind.STRING),
    Field("decomposition_subgraph_index", 1, Kind.SCALAR, "i"),
    Field("composite_attributes", 2, Kind.BULK, "B"),
    Field("composite_attributes_format", 3, Kind.SCALAR, "b"),
    Field("version", 4, Kind.SCALAR, "i"),
)
