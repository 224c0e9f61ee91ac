"""The first MNN release that gets each form right. docs/reference/devices.md prints this table."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from graphopt.compat.low_memory import Grouping, grouping_of
from graphopt.compat.padding import states_both_forms
from graphopt.errors import UnsupportedError, option
from graphopt.external.placement import UNJUDGED
from graphopt.mnn.document import Document
from graphopt.mnn.encodings import Integers
from graphopt.mnn.int8 import int8_convolutions
from graphopt.mnn.scope import Scope, scopes
from graphopt.mnn.tables import (
    AttentionParam,
    BinaryOp,
    BinaryOpOperation,
    Blob,
    Convolution2D,
    Op,
    OpType,
    Pool,
    RNNParam,
    ShapeParam,
    UnaryOp,
    UnaryOpOperation,
)
from graphopt.mnn.version import NEWEST, OLDEST, Release
from graphopt.mnn.weights import ANY_CONVOLUTION, CONVOLUTIONS, DECONVOLUTIONS, Weights
from graphopt.wire.flatbuf.table import has_unknown


class Site:
    """A graph, with what the table needs to know of an op's surroundings."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.int8_convolutions = int8_convolutions(scope)

    @cached_property
    def producers(self) -> dict[int, Op]:
        return {tensor: op for op in self.scope.ops for tensor in op.outputs}

    @cached_property
    def reader_counts(self) -> Counter[int]:
        return Counter(tensor for op in self.scope.ops for tensor in set(op.inputs))

    def source(self, op: Op, position: int) -> Op | None:
        inputs = op.inputs
        return self.producers.get(inputs[position]) if position < len(inputs) else None


class Form(NamedTuple):
    what: str
    first: Release
    before: str  # what older releases do with it
    types: Collection[OpType] = ()
    is_in: Callable[[Op, Site], object] = lambda op, site: True
    is_in_tie: Callable[[Any], object] | None = None  # for forms of an LLM folder's `tie_embeddings`, by key


def with_integers(test: Callable[[Grouping], object]) -> Callable[[Op, Site], object]:
    """A test of ops that is true of a plain Convolution whose integer weights pass `test`."""

    def is_in(op: Op, site: Site) -> object:
        return op not in site.int8_convolutions and (grouping := grouping_of(op)) and test(grouping)

    return is_in


def _reads_an_input(op: Op, site: Site) -> bool:
    source = site.source(op, 0)
    return source is not None and source.type == OpType.Input


def _misreads_its_bias(op: Op, site: Site) -> bool:
    """Old releases look for the candidate's recurrent bias four times too far in, which a longer bias can allow for."""
    if not isinstance(op.main, RNNParam) or op.main.linearBeforeReset:
        return False
    bias = site.source(op, 5)
    return not (bias and isinstance(bias.main, Blob) and math.prod(bias.main.dims or ()) >= 9 * op.main.numUnits)


def _has_zero_points(op: Op, site: Site) -> bool:
    integer = op.main.symmetricQuan if op in site.int8_convolutions and isinstance(op.main, Convolution2D) else None
    return bool(integer and (integer.zeroPoint or integer.outputZeroPoint))


def _has_half_scales(op: Op, site: Site) -> bool:
    weights = Weights.of(op)
    return weights is not None and isinstance(weights.encoding, Integers) and weights.encoding.half_scales


def _is_symmetric(tie: Any) -> bool:
    block, bits = tie.get("quant_block"), tie.get("quant_bit")
    if not block or bits not in (4, 8) or not isinstance(block, int):
        return False
    groups = tie["bytes"] * 8 // bits // block
    return bool(tie["alpha_size"] == (2 if tie["is_half"] else 4) * groups)


SILU = Form(
    "the SILU operation",
    Release(3, 0, 1),
    "fails",
    {OpType.UnaryOp},
    lambda op, site: isinstance(op.main, UnaryOp) and op.main.opType == UnaryOpOperation.SILU,
)
DECONVOLVED_INPUT = Form(
    "a deconvolution straight from an input", Release(3, 1, 0), "crashes", DECONVOLUTIONS, _reads_an_input
)
ODD_CHANNELS = Form(
    "integer weights on input channels that 8 does not divide",
    Release(3, 1, 0),
    "is wrong in low-memory mode",
    {OpType.Convolution},
    with_integers(lambda grouping: grouping.inputs % 8),
)
BLOCKS_ON_A_KERNEL = Form(
    "blocks on a kernel larger than 1x1",
    Release(3, 2, 0),
    "is wrong in low-memory mode",
    {OpType.Convolution},
    with_integers(lambda grouping: grouping.has_blocks and grouping.area > 1),
)
GRU_RESET_FIRST = Form(
    "a GRU without linearBeforeReset", Release(3, 2, 2), "is wrong", {OpType.RNNSequenceGRU}, _misreads_its_bias
)
ZERO_POINTS = Form(
    "int8 activations with zero points", Release(3, 5, 0), "may be wrong", CONVOLUTIONS, _has_zero_points
)
HALF_SCALES = Form(
    "float16 scales",
    Release(3, 6, 0),
    "crashes, or is wrong",
    ANY_CONVOLUTION,
    _has_half_scales,
)
PIPELINE_TOKENIZER = Form("a tokenizer in the `.mtok` format", Release(3, 5, 0), "cannot read it")
FORMS = (
    SILU,
    Form("a tied table of 8 bits", Release(3, 0, 1), "is wrong", is_in_tie=lambda tie: tie.get("quant_bit") == 8),
    Form(
        "a tied table past 2 GiB",
        Release(3, 0, 1),
        "is wrong",
        is_in_tie=lambda tie: tie.get("alpha_offset", 0) >= 2**31,
    ),
    Form("the Stft op", Release(3, 0, 2), "fails", {OpType.Stft}),
    DECONVOLVED_INPUT,
    ODD_CHANNELS,
    Form("a symmetric tied table", Release(3, 1, 1), "is wrong", is_in_tie=_is_symmetric),
    BLOCKS_ON_A_KERNEL,
    Form("the MoE op", Release(3, 2, 0), "fails", {OpType.MoE}),
    Form("a tied table of float16", Release(3, 2, 0), "is wrong", is_in_tie=lambda tie: tie.get("quant_bit") == 16),
    GRU_RESET_FIRST,
    Form(
        "a `quant_block` of 0",
        Release(3, 2, 3),
        "crashes, or is wrong",
        is_in_tie=lambda tie: tie.get("quant_bit") != 16 and not tie.get("quant_block"),
    ),
    Form("the LinearAttention op", Release(3, 4, 1), "fails", {OpType.LinearAttention}),
    ZERO_POINTS,
    Form(
        "a Shape op with a start or an end",
        Release(3, 5, 0),
        "gives the whole shape",
        {OpType.Shape},
        lambda op, site: isinstance(op.main, ShapeParam) and (op.main.hasStart or op.main.hasEnd),
    ),
    PIPELINE_TOKENIZER,
    HALF_SCALES,
    Form(
        "Attention that shares a cache",
        Release(3, 6, 0),
        "is wrong",
        {OpType.Attention},
        lambda op, site: isinstance(op.main, AttentionParam) and op.main.kv_shared_layer_index >= 0,
    ),
    Form(
        "`tie_embeddings` that is not a list of five",
        Release(3, 6, 0),
        "is wrong",
        is_in_tie=lambda tie: not tie["is_list_of_five"],
    ),
    Form(
        "a pool with `pads`, but without padX and padY",
        NEWEST,
        "does not shift its window",
        {OpType.Pooling},
        lambda op, site: isinstance(op.main, Pool) and not states_both_forms(op.main),
    ),
    Form(
        "Attention with a packed output or its own scale",
        NEWEST,
        "is wrong",
        {OpType.Attention},
        lambda op, site: isinstance(op.main, AttentionParam) and (op.main.output_c4 or op.main.attnScale),
    ),
    Form("the RoPE op", NEWEST, "fails", {OpType.RoPE}),
    Form(
        "the MUL_SILU operation",
        NEWEST,
        "fails",
        {OpType.BinaryOp},
        lambda op, site: isinstance(op.main, BinaryOp) and op.main.opType == BinaryOpOperation.MUL_SILU,
    ),
)
_BY_TYPE = {kind: [form for form in FORMS if kind in form.types] for form in FORMS for kind in form.types}
_UNKNOWN = Form(f"something that MNN {NEWEST} lacks", Release(*NEWEST[:2], NEWEST.patch + 1), "may fail")


class Use(NamedTuple):
    form: Form
    where: str
    op: Op | None = None

    @property
    def release(self) -> str:
        return f">{NEWEST}" if self.form is _UNKNOWN else str(self.form.first)

    def __str__(self) -> str:
        return f"{self.form.what}, in {self.where}"


def uses(document: Document) -> Iterator[Use]:
    """Each place where the model has a form that the oldest release lacks."""
    for scope in scopes(document.net):
        site = Site(scope)
        for op in scope.ops:
            if has_unknown(op) or op.type in UNJUDGED or not op.type.is_known:
                yield Use(_UNKNOWN, scope.describe(op), op)
            for form in _BY_TYPE.get(op.type, ()):
                if form.is_in(op, site):
                    yield Use(form, scope.describe(op), op)
    for where, features in (document.companions.features() if document.companions else {}).items():
        if features.get("is_mtok"):
            yield Use(PIPELINE_TOKENIZER, where)
        if tie := features.get("tie"):
            yield from (Use(form, where) for form in FORMS if form.is_in_tie and form.is_in_tie(tie))


def oldest_runtime(document: Document) -> tuple[str, str | None]:
    """The oldest release that runs the model, and what rules out those before it."""
    use = max(uses(document), key=lambda use: use.form.first, default=None)
    return (use.release, str(use)) if use else (str(OLDEST), None)


def refuse_newer_forms(document: Document, floor: Release, but_for: Collection[Op | None] = (), hint: str = "") -> None:
    for use in uses(document):
        if use.form.first > floor and use.op not in but_for:
            raise UnsupportedError(
                f"{document.name} cannot meet {option('min_runtime', str(floor))}: {use}, needs MNN {use.release}{hint}"
            )
