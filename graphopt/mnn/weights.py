"""A convolution's weights, whatever their encoding."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Self

from graphopt.mnn.encodings import FLOAT32, Encoded, Encoding, encoding_of
from graphopt.mnn.records import segments, size_of
from graphopt.mnn.tables import Convolution2D, Convolution2DCommon, Op, OpType
from graphopt.storage.payload import Payload

if TYPE_CHECKING:
    from graphopt.mnn.values import Array, Values

CONVOLUTIONS = frozenset({OpType.Convolution, OpType.ConvolutionDepthwise})
DECONVOLUTIONS = frozenset({OpType.Deconvolution, OpType.DeconvolutionDepthwise})
INT8_CONVOLUTIONS = frozenset({OpType.ConvInt8, OpType.DepthwiseConvInt8})
ANY_CONVOLUTION = CONVOLUTIONS | DECONVOLUTIONS | INT8_CONVOLUTIONS
DEPTHWISE = frozenset({OpType.ConvolutionDepthwise, OpType.DeconvolutionDepthwise, OpType.DepthwiseConvInt8})


class Weights:
    """A view of a Convolution2D table. It can describe a damaged one; only `values` then raises."""

    # Those of the table's fields that `replace` sets.
    FIELDS = ("weight", "quanParameter", "sparseParameter")

    def __init__(self, op: Op, table: Convolution2D) -> None:
        self.op, self.table = op, table
        self.common = table.common or Convolution2DCommon()

    @classmethod
    def of(cls, op: Op | None) -> Self | None:
        return cls(op, op.main) if op and isinstance(op.main, Convolution2D) else None

    @cached_property
    def encoding(self) -> Encoding:
        return encoding_of(self.table)

    @property
    def count(self) -> int | None:
        """How many there are, if the data says."""
        count = self.encoding.count(self.table)
        return count or size_of(self.int8_data) if self.encoding == FLOAT32 else count

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The four natural axes, or none if the data does not fit. `inputCount` is often 0, so the data comes first."""
        common = self.common
        if min(common.outputCount, common.kernelY, common.kernelX, common.group) < 1:
            return ()
        outputs, count = common.outputCount, self.count
        if count is None:
            count = outputs * self.area * (1 if self.op.type in DEPTHWISE else common.inputCount // common.group)
        inputs, spare = divmod(count, outputs * self.area)
        if spare or inputs < 1:
            return ()
        if self.op.type == OpType.Deconvolution and outputs % common.group == 0:
            return inputs * common.group, outputs // common.group, common.kernelY, common.kernelX
        return outputs, inputs, common.kernelY, common.kernelX

    @property
    def area(self) -> int:
        return self.common.kernelY * self.common.kernelX

    @property
    def nbytes(self) -> int:
        """With the scales, and without the bias."""
        return sum(part.nbytes for part in segments(self.table)) - size_of(self.table.bias)

    @property
    def stream(self) -> Payload | None:
        """The stored bytes without their header. An embedding table may hold the same."""
        data, start = segments(self.table)[0].payload, self.encoding.header_bytes(self.table)
        return data.slice(start, data.nbytes - start) if data and start else data

    @property
    def int8_data(self) -> Payload | None:
        """The weights that old int8 convolutions keep in a field of their own. They cannot be read as floats."""
        return self.table.symmetricQuan.weight if self.table.symmetricQuan else None

    @property
    def have_integer_scales(self) -> bool:
        return bool(self.table.quanParameter and self.table.quanParameter.has_scaleInt)

    @property
    def are_for_int8_activations(self) -> bool:
        """Whether they were calibrated together with the activations."""
        quan = self.table.quanParameter
        return bool((quan and quan.scaleIn) or self.have_integer_scales or self.int8_data)

    @property
    def are_inputs(self) -> bool:
        """Whether the op takes its weights from its inputs, and ignores these."""
        shape_inputs = self.op.type in DECONVOLUTIONS and self.common.hasOutputShape
        return len(self.op.inputs) - shape_inputs > 1

    @property
    def are_whole(self) -> bool:
        """Whether the weights and the bias fit the op's sizes."""
        return bool(self.shape and self.op.inputs and size_of(self.table.bias) == 4 * self.common.outputCount)

    def is_grouped(self, input_channels: object = None) -> bool:
        """Depthwise ops do not count. Some converters leave `group` at 1, and only the input's channels then tell."""
        if self.op.type in DEPTHWISE:
            return False
        is_told = self.op.type == OpType.Convolution and isinstance(input_channels, int) and bool(self.shape)
        return self.common.group > 1 or (is_told and input_channels != self.shape[1])

    def values(self) -> Values:
        return self.encoding.decode(self.table)

    @property
    def bias(self) -> Array:
        """As float64, to compute with."""
        assert self.table.bias is not None
        return self.table.bias.array("float32").astype("float64")

    @bias.setter
    def bias(self, values: Array) -> None:
        self.table.bias = Payload.of(values, "float32")

    def replace(self, encoded: Encoded) -> None:
        """What the old encoding said of int8 activations is kept."""
        table, old = self.table, self.table.quanParameter
        table.weight = table.quanParameter = table.sparseParameter = None
        encoded.encoding.store(table, encoded)
        if old and (new := table.quanParameter):
            fields = ["has_scaleInt", "quantScale", "aMaxOrBits", "aMin"] if old.has_scaleInt else []
            fields += [field for field in ("scaleIn", "scaleOut") if getattr(old, field)]
            vars(new).update({field: getattr(old, field) for field in fields})
        self.encoding = encoded.encoding
        vars(self).pop("shape", None)
