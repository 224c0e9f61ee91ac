"""The bugs that some release of MNN has fixed, and so the oldest release that runs a model."""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from graphopt.compat.bug import Bug, Site, by_op_type, with_integers
from graphopt.errors import UnsupportedError, option
from graphopt.external.placement import UNJUDGED
from graphopt.mnn import tables as t
from graphopt.mnn.document import Document
from graphopt.mnn.encodings import Integers
from graphopt.mnn.padding import states_pads_both_ways
from graphopt.mnn.scope import scopes
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.version import NEWEST, OLDEST, Release
from graphopt.mnn.weights import ANY_CONVOLUTION, CONVOLUTIONS, DECONVOLUTIONS, Weights
from graphopt.wire.flatbuf.table import has_unknown


def _reads_an_input(op: Op, site: Site) -> bool:
    source = site.source(op, 0)
    return source is not None and source.type == OpType.Input


def _misreads_its_bias(op: Op, site: Site) -> bool:
    """Old releases look for the candidate's recurrent bias four times too far in, which a longer bias can allow for."""
    if not isinstance(op.main, t.RNNParam) or op.main.linearBeforeReset:
        return False
    bias = site.source(op, 5)
    return not (bias and isinstance(bias.main, t.Blob) and math.prod(bias.main.dims or ()) >= 9 * op.main.numUnits)


def _has_zero_points(op: Op, site: Site) -> bool:
    integer = op.main.symmetricQuan if op in site.int8_convolutions and isinstance(op.main, t.Convolution2D) else None
    return bool(integer and (integer.zeroPoint or integer.outputZeroPoint))


def _has_half_scales(op: Op, site: Site) -> bool:
    weights = Weights.of(op) if isinstance(op.main, t.Convolution2D) and op.main.quanParameter else None
    return weights is not None and isinstance(weights.encoding, Integers) and weights.encoding.half_scales


def _is_symmetric(tie: Any) -> bool:
    block, bits = tie.get("quant_block"), tie.get("quant_bit")
    if not block or bits not in (4, 8) or not isinstance(block, int):
        return False
    groups = tie["bytes"] * 8 // bits // block
    return bool(tie["alpha_size"] == (2 if tie["is_half"] else 4) * groups)


SILU = Bug(
    "the SILU operation",
    "fails",
    Release(3, 0, 1),
    instead="the input times its sigmoid",
    is_legalized=True,
    types={OpType.UnaryOp},
    is_in=lambda op, site: isinstance(op.main, t.UnaryOp) and op.main.opType == t.UnaryOpOperation.SILU,
)
DECONVOLVED_INPUT = Bug(
    "a deconvolution that reads a model input directly",
    "crashes",
    Release(3, 1, 0),
    instead="a copy between the two",
    is_legalized=True,
    types=DECONVOLUTIONS,
    is_in=_reads_an_input,
)
NOT_ON_THE_CPU = {OpType.GroupNorm, OpType.EltwiseInt8}  # of a stock build; some other back ends have them
ODD_CHANNELS = Bug(
    "integer weights whose input channels are not a multiple of 8",
    "is wrong in low-memory mode",
    Release(3, 1, 0),
    instead="float16 weights",
    types={OpType.Convolution},
    is_in=with_integers(lambda grouping: grouping.inputs % 8),
)
BLOCKS_ON_A_KERNEL = Bug(
    "blocks on a kernel larger than 1x1",
    "is wrong in low-memory mode",
    Release(3, 2, 0),
    instead="one scale for each output channel",
    types={OpType.Convolution},
    is_in=with_integers(lambda grouping: grouping.has_blocks and grouping.area > 1),
)
GRU_RESET_FIRST = Bug(
    "a GRU without linearBeforeReset",
    "is wrong",
    Release(3, 2, 2),
    instead="a longer bias, which old releases read correctly",
    types={OpType.RNNSequenceGRU},
    is_in=_misreads_its_bias,
)
ZERO_POINTS = Bug(
    "int8 activations with zero points", "may be wrong", Release(3, 5, 0), types=CONVOLUTIONS, is_in=_has_zero_points
)
PIPELINE_TOKENIZER = Bug("a tokenizer in the `.mtok` format", "cannot read it", Release(3, 5, 0))
HALF_SCALES = Bug(
    "float16 scales",
    "crashes, or is wrong",
    Release(3, 6, 0),
    instead="float32 scales",
    types=ANY_CONVOLUTION,
    is_in=_has_half_scales,
)
FIXED_BUGS = (
    SILU,
    Bug(
        "a tied embedding table of 8 bits",
        "is wrong",
        Release(3, 0, 1),
        is_in_tie=lambda tie: tie.get("quant_bit") == 8,
    ),
    Bug(
        "a tied embedding table past 2 GiB",
        "is wrong",
        Release(3, 0, 1),
        is_in_tie=lambda tie: tie.get("alpha_offset", 0) >= 2**31,
    ),
    Bug("the Stft op", "fails", Release(3, 0, 2), types={OpType.Stft}),
    DECONVOLVED_INPUT,
    ODD_CHANNELS,
    Bug("a symmetric tied embedding table", "is wrong", Release(3, 1, 1), is_in_tie=_is_symmetric),
    BLOCKS_ON_A_KERNEL,
    Bug("the MoE op", "fails", Release(3, 2, 0), types={OpType.MoE}),
    Bug(
        "a tied embedding table of float16",
        "is wrong",
        Release(3, 2, 0),
        is_in_tie=lambda tie: tie.get("quant_bit") == 16,
    ),
    GRU_RESET_FIRST,
    Bug(
        "a `quant_block` of 0",
        "crashes, or is wrong",
        Release(3, 2, 3),
        is_in_tie=lambda tie: tie.get("quant_bit") != 16 and not tie.get("quant_block"),
    ),
    Bug("the LinearAttention op", "fails", Release(3, 4, 1), types={OpType.LinearAttention}),
    ZERO_POINTS,
    Bug(
        "a Shape op with a start or an end",
        "gives the whole shape",
        Release(3, 5, 0),
        types={OpType.Shape},
        is_in=lambda op, site: isinstance(op.main, t.ShapeParam) and (op.main.hasStart or op.main.hasEnd),
    ),
    PIPELINE_TOKENIZER,
    HALF_SCALES,
    Bug(
        "Attention that shares a cache",
        "is wrong",
        Release(3, 6, 0),
        types={OpType.Attention},
        is_in=lambda op, site: isinstance(op.main, t.AttentionParam) and op.main.kv_shared_layer_index >= 0,
    ),
    Bug(
        "LinearAttention in a new chat",
        "keeps the state of the last one",
        Release(3, 6, 0),
        types={OpType.LinearAttention},
    ),
    Bug(
        "`tie_embeddings` that is not a list of five",
        "is wrong",
        Release(3, 6, 0),
        instead="a list of five",
        is_in_tie=lambda tie: not tie["is_list_of_five"],
    ),
    Bug(
        "a pool with `pads`, but without padX and padY",
        "does not shift its window",
        Release(3, 6, 1),
        instead="both",
        is_legalized=True,
        types={OpType.Pooling},
        is_in=lambda op, site: isinstance(op.main, t.Pool) and not states_pads_both_ways(op.main),
    ),
    Bug(
        "Attention with an NC4HW4 output or its own scale",
        "is wrong",
        Release(3, 6, 1),
        types={OpType.Attention},
        is_in=lambda op, site: isinstance(op.main, t.AttentionParam) and (op.main.output_c4 or op.main.attnScale),
    ),
    Bug("the RoPE op", "fails", Release(3, 6, 1), types={OpType.RoPE}),
    Bug(
        "the MUL_SILU operation",
        "fails",
        Release(3, 6, 1),
        types={OpType.BinaryOp},
        is_in=lambda op, site: isinstance(op.main, t.BinaryOp) and op.main.opType == t.BinaryOpOperation.MUL_SILU,
    ),
)
_BY_TYPE = by_op_type(FIXED_BUGS)
_UNKNOWN = Bug(f"something that MNN {NEWEST} lacks", "may fail", NEWEST._replace(patch=NEWEST.patch + 1))


class Use(NamedTuple):
    """A place where a model meets one of these bugs."""

    bug: Bug
    place: str
    op: Op | None = None

    @property
    def release(self) -> str:
        return f">{NEWEST}" if self.bug is _UNKNOWN else str(self.bug.first)

    def __str__(self) -> str:
        is_the_op_itself = self.op is not None and self.bug.what == f"the {self.op.type.name} op"
        return f"the {self.place}" if is_the_op_itself else f"{self.bug.what}, in {self.place}"


def uses(document: Document) -> Iterator[Use]:
    for scope in scopes(document.net):
        site = Site(scope)
        unknown_types = {kind for kind in {op.type for op in scope.ops} if kind in UNJUDGED or not kind.is_known}
        for op in scope.ops:
            if has_unknown(op) or op.type in unknown_types:
                yield Use(_UNKNOWN, scope.describe(op), op)
            for bug in _BY_TYPE.get(op.type, ()):
                if bug.is_in(op, site):
                    yield Use(bug, scope.describe(op), op)
    for file, features in (document.companions.features() if document.companions else {}).items():
        if features.get("is_mtok"):
            yield Use(PIPELINE_TOKENIZER, file)
        if tie := features.get("tie"):
            yield from (Use(bug, file) for bug in FIXED_BUGS if bug.is_in_tie and bug.is_in_tie(tie))


def oldest_runtime(document: Document) -> tuple[str, str | None]:
    """The oldest release that runs the model, and what rules out those before it."""
    use = max(uses(document), key=lambda use: use.bug.first, default=None)
    return (use.release, str(use)) if use else (str(OLDEST), None)


def refuse_newer_variants(
    document: Document, oldest: Release, but_for: Collection[Op | None] = (), hint: str = ""
) -> None:
    for use in uses(document):
        if use.bug.first > oldest and use.op not in but_for:
            wanted = option("min_runtime", str(oldest))
            raise UnsupportedError(f"{document.name} cannot meet {wanted}: {use}, needs MNN {use.release}{hint}")
