"""Give a convolution new weights in the encoding that it already has."""

import numpy as np

from graphopt.errors import UnsupportedError
from graphopt.mnn.document import Document
from graphopt.mnn.encodings import Idst, packed_header, stored_count
from graphopt.mnn.llm import Embeddings
from graphopt.mnn.records import segments
from graphopt.mnn.tables import Convolution2D, IDSTQuan, Op
from graphopt.mnn.values import Array, array_values, grid_of
from graphopt.quant.encoding import Encoded, encode, refuse_unfit
from graphopt.quant.grid import Format
from graphopt.storage.payload import Payload, same_bytes
from graphopt.storage.spill import Spill


def computes_in_int8(conv: Convolution2D) -> bool:
    """Whether the convolution's weights were calibrated together with its activations."""
    quan = conv.quanParameter
    return bool(quan and (quan.scaleIn or quan.has_scaleInt)) or bool(conv.symmetricQuan and conv.symmetricQuan.weight)


def format_of(conv: Convolution2D) -> Format | int:
    """The encoding of dense weights. The sparse and raw integer encodings give the packed one that matches."""
    quan = conv.quanParameter
    if quan is None or quan.index is not None:
        return 32
    if quan.type == Idst.FLOAT16:
        return 16
    count, header = stored_count(conv) or 0, packed_header(quan)
    grid = grid_of(conv, count)
    stated = quan.aMaxOrBits if quan.type == Idst.SPARSE_PACKED and 2 <= quan.aMaxOrBits <= 8 else 8
    half_scales = segments(conv)[1].itemsize == 2
    bits = max(2, header.bits) if header else stated
    return Format(bits, count // grid.groups, not grid.asymmetric, half_scales, centred=quan.aMin > 0)


def is_embedding_table(document: Document, conv: Convolution2D) -> bool:
    """Whether the LLM engine also reads this layer's weights as its token table."""
    table, quan = document.llm.embeddings if document.llm else None, conv.quanParameter
    if table is None or quan is None or quan.buffer is None or not 0 <= quan.buffer.nbytes - table.stream.nbytes < 300:
        return False
    return same_bytes(table.stream, quan.buffer.slice(quan.buffer.nbytes - table.stream.nbytes, table.stream.nbytes))


def as_embeddings(encoded: Encoded) -> Embeddings:
    form = encoded.form
    if not isinstance(form, Format):
        return Embeddings(encoded.stream, encoded.stream.slice(0, 0), {"quant_bit": form})
    assert encoded.alpha is not None
    block, dtype = form.group, "fp16" if form.half_scales else "fp32"
    return Embeddings(
        encoded.stream, encoded.alpha, {"quant_bit": form.bits, "quant_block": block, "alpha_dtype": dtype}
    )


def reencode(document: Document, op: Op, weights: Array, spill: Spill) -> None:
    """Replace the weights with as many others. Width, grouping and scale type stay; sparse integers become dense."""
    conv = op.main
    assert isinstance(conv, Convolution2D) and conv.common is not None
    old, rows = conv.quanParameter, conv.common.outputCount
    if conv.symmetricQuan and conv.symmetricQuan.weight:
        raise UnsupportedError("its int8 weights are scaled together with its activations, and have no float form")
    if old and old.index is not None:
        _refill_sparse(old, weights.ravel())
        return
    tied = is_embedding_table(document, conv)
    encoded = encode(array_values(weights.astype(np.float32, copy=False)), rows, format_of(conv), spill)
    encoded.put_into(conv)
    if old and (new := conv.quanParameter):
        new.scaleIn, new.scaleOut = old.scaleIn, old.scaleOut
        if old.has_scaleInt:  # these then describe the activations
            new.has_scaleInt, new.quantScale, new.aMaxOrBits, new.aMin = True, old.quantScale, old.aMaxOrBits, old.aMin
    if tied and document.llm:
        document.llm.embeddings = as_embeddings(encoded)


def _refill_sparse(quan: IDSTQuan, weights: Array) -> None:
    assert quan.index is not None
    refuse_unfit(weights, weights, 32)
    kept = weights[quan.index.array(np.uint32)]
    if np.count_nonzero(kept) != np.count_nonzero(weights):
        raise UnsupportedError("it is sparse, and the new weights are not zero wherever it stores none")
    quan.alpha = Payload.of(kept, np.float32)
