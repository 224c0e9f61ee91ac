"""The families of ops that a profile colors, the same for every model."""

_FAMILIES = {
    "convolutions and matrix products": (
        "blue",
        "Convolution ConvolutionDepthwise Convolution3D Deconvolution DeconvolutionDepthwise ConvTranspose3D ConvInt8 "
        "DepthwiseConvInt8 MatMul BatchMatMul InnerProduct FusedLinear Attention LinearAttention LSTM RNNSequenceGRU "
        "Recurrent",
    ),
    "elementwise": (
        "orange",
        "BinaryOp UnaryOp Eltwise EltwiseInt8 ReLU ReLU6 PReLU ELU Selu Sigmoid TanH Scale Select Cast "
        "FloatToInt8 Int8ToFloat",
    ),
    "norms, pools and reductions": (
        "green",
        "LayerNorm GroupNorm Normalize LRN Softmax Pooling Pooling3D Reduction ArgMax ArgMin TopKV2 CumSum",
    ),
    "shapes and copies": (
        "purple",
        "ConvertTensor Reshape Flatten Squeeze Unsqueeze ExpandDims Transpose Permute Concat Pack Unpack Slice SliceTf "
        "StridedSlice Crop Padding Tile BroadcastTo Gather GatherV2 GatherND GatherElements ScatterNd ScatterElements "
        "DepthToSpace SpaceToDepth Raster Identity Shape Rank Size",
    ),
    "embeddings and constants": ("teal", "Embedding Const TrainableParam"),
    "others": ("gray", ""),
}
_FAMILY_OF = {kind: family for family, (_, kinds) in _FAMILIES.items() for kind in kinds.split()}

FAMILY_COLORS = {family: color for family, (color, _) in _FAMILIES.items()}


def family_of(kind: str) -> str:
    """`kind` is that of a `LayerProfile`."""
    return _FAMILY_OF.get(kind, "others")
