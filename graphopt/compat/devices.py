"""The bugs that the newest MNN still has on some core or back end, and the warnings for a model that meets them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from graphopt.compat import detectors as spot
from graphopt.compat.bug import Bug, by_op_type, with_integers
from graphopt.compat.clip_bounds import survives_printing
from graphopt.compat.low_memory import breaks_dot_product_cores
from graphopt.inference.data_flow import ops_on_data
from graphopt.mnn.document import Document
from graphopt.mnn.tables import OpType
from graphopt.mnn.weights import CONVOLUTIONS, DECONVOLUTIONS
from graphopt.text import some

BACKWARD_SLICE = Bug(
    "a backward slice of more than three axes, or one that stops early",
    "can crash or overwrite a tensor",
    where="any CPU",
    code="copy",
    instead="gathers",
    is_legalized=True,
    types={OpType.StridedSlice},
    is_in=spot.steps_backwards,
)
RESIZE_1D = Bug(
    "a 1-D resize by scales",
    "reads unset memory, and is sometimes wrong",
    where="any CPU",
    code="resize",
    instead="a 2-D resize",
    is_legalized=True,
    types={OpType.Interp},
    is_in=spot.lacks_a_width_scale,
)
PADS_ONLY = Bug(
    "`pads` without the same values in padX and padY",
    "is ignored",
    where="Metal and Vulkan",
    code="gpu",
    instead="both",
    is_legalized=True,
    types={*CONVOLUTIONS, *DECONVOLUTIONS, OpType.Pooling},
    is_in=spot.states_only_pads,
)
INFINITE_CLIP = Bug(
    "a clip with an infinite bound",
    "crashes",
    where="OpenCL",
    code="gpu",
    instead="the largest float",
    is_legalized=True,
    types={OpType.ReLU6},
    is_in=spot.has_bound(math.isinf),
)
NORM_RANK = Bug(
    "a LayerNorm at some ranks and axes",
    "is wrong",
    where="OpenCL in image mode",
    code="gpu",
    instead="the same op between reshapes",
    is_legalized=True,
    types={OpType.LayerNorm},
    is_in=spot.has_an_awkward_rank,
)
LONG_SOFTMAX = Bug(
    "a Softmax along an axis that may be longer than 4, or than 16 at the end of a matrix",
    "can be wrong",
    where="Vulkan",
    code="vulkan",
    instead="the same at rank 5, which runs on the CPU, if the rank is known",
    is_legalized=True,
    types={OpType.Softmax},
    is_in=spot.may_race,
)
LARGE_AVERAGE = Bug(
    "an average pool that may have more than 512 terms",
    "loses much of its sum",
    where="ARM and Vulkan in float16",
    code="float16",
    instead="a reduction if it is global, and otherwise a pool for each axis",
    is_legalized=True,
    types={OpType.Pooling, OpType.Pooling3D},
    is_in=spot.averages_too_many,
)
BYTE_TABLE = Bug(
    "a Gather from a constant of bytes, such as a quantized embedding table",
    "misreads the constant",
    where="Vulkan with the Module API",
    code="vulkan",
    instead="the constant as a third input too, which keeps it on the CPU",
    is_legalized=True,
    types={OpType.Gather, OpType.GatherV2},
    is_in=spot.gathers_bytes,
)

# `convert` warns of those that it had to write.
OP_HAZARDS = (
    BACKWARD_SLICE,
    RESIZE_1D,
    Bug(
        "a Softmax along a short axis that is not the last",
        "clips its logits to ±87",
        where="any CPU",
        code="softmax",
        instead="the maximum is subtracted first",
        types={OpType.Softmax},
        is_in=spot.may_overflow,
    ),
    PADS_ONLY,
    Bug(
        "an average pool that counts its padding",
        "leaves the padding out",
        where="Metal and Vulkan",
        code="gpu",
        instead="a Padding op first",
        types={OpType.Pooling},
        is_in=spot.counts_padding,
    ),
    LARGE_AVERAGE,
    Bug(
        "a padded pool that is larger than its input",
        "is cut short",
        where="Metal and Vulkan",
        code="gpu",
        instead="gathers",
        types={OpType.Pooling},
        is_in=spot.outgrows_its_input,
    ),
    Bug(
        "a convolution padded only at the end, or a 3x3 one padded by 1 at the start and 3 or more at the end",
        "can miss that padding",
        where="Metal, Vulkan and OpenCL",
        code="gpu",
        instead="a Padding op first",
        types=CONVOLUTIONS,
        is_in=spot.is_padded_at_the_end,
    ),
    Bug(
        "a dilated deconvolution",
        "ignores its dilation",
        where="OpenCL",
        code="gpu",
        instead="the kernel with zeros in its gaps",
        types=DECONVOLUTIONS,
        is_in=spot.is_dilated,
    ),
    INFINITE_CLIP,
    Bug(
        "a clip whose bound needs more than six decimals",
        "loses the other decimals",
        where="OpenCL",
        code="gpu",
        instead="a maximum and a minimum",
        types={OpType.ReLU6},
        is_in=spot.has_bound(lambda bound: not survives_printing(bound)),
    ),
    Bug(
        "the square of an integer",
        "goes through float32, and is exact only up to 4,096",
        where="OpenCL and Metal",
        code="gpu",
        instead="products of 12-bit parts",
        types={OpType.UnaryOp},
        is_in=spot.squares_integers,
    ),
    Bug(
        "a Select of integers",
        "treats them as floats",
        where="OpenCL",
        code="gpu",
        instead="products of 12-bit parts",
        types={OpType.Select},
        is_in=spot.on_integers,
    ),
    NORM_RANK,
    Bug(
        "a Softmax or a reduction at some ranks and axes",
        "is wrong",
        where="OpenCL in image mode",
        code="gpu",
        instead="the same op between reshapes",
        types={OpType.Reduction, OpType.Softmax},
        is_in=spot.has_an_awkward_rank,
    ),
    Bug(
        "a GatherElements or ScatterElements with an axis",
        "crashes",
        where="OpenCL and Vulkan",
        code="gpu",
        instead="that axis is moved to the front",
        types={OpType.GatherElements, OpType.ScatterElements},
        is_in=lambda op, site: len(op.inputs) > (2 if op.type == OpType.GatherElements else 3),
    ),
    Bug(
        "a 2-D GridSample",
        "takes its alignCorners at random",
        where="ARM in float16, with MNN 3.5.0 to 3.6.1",
        code="float16",
        instead="gathers",
        types={OpType.GridSample},
        is_in=lambda op, site: site.fact(op).rank != 5,
    ),
    Bug(
        "a loop that reads its iteration number, or stacks its results as they are",
        "sees the number 0, or repeats its first result",
        where="ARM in float16, and GPUs",
        code="float16",
        instead="a counter as a loop variable, and a slice that depends on it",
        types={OpType.While},
        is_in=spot.repeats_its_first_iteration,
    ),
    LONG_SOFTMAX,
    Bug(
        "a CumSum along an axis of length 2",
        "is wrong",
        where="Vulkan",
        code="vulkan",
        instead="two zeros are added, and cut off again",
        types={OpType.CumSum},
        is_in=spot.sums_two_elements,
    ),
    Bug(
        "a depthwise deconvolution",
        "is wrong on a batch of more than one",
        where="Vulkan",
        code="vulkan",
        instead="its weights as inputs, so that it runs on the CPU",
        types={OpType.DeconvolutionDepthwise},
        is_in=lambda op, site: len(op.inputs) == 1 and spot.may_have_a_batch(0)(op, site),
    ),
    Bug(
        "the maximum or minimum of integers along an axis",
        "is wrong",
        where="OpenCL",
        code="opencl",
        instead="reductions of floats, one digit at a time",
        types={OpType.Reduction},
        is_in=spot.seeks_an_extreme_integer,
    ),
    Bug(
        "an LSTM",
        "is wrong on a batch of more than one sequence",
        where="OpenCL",
        code="opencl",
        types={OpType.LSTM},
        is_in=spot.may_have_a_batch(1),
    ),
    Bug(
        "an RNN", "is wrong unless it runs forwards, on one sequence", where="OpenCL", code="opencl", types={OpType.RNN}
    ),
    Bug(
        "a scatter that adds or multiplies",
        "can lose updates",
        where="OpenCL",
        code="opencl",
        types={OpType.ScatterNd, OpType.ScatterElements},
        is_in=spot.combines_its_updates,
    ),
    Bug(
        "a TopK with k above 8",
        "can miss some of the largest values",
        where="OpenCL and Vulkan",
        code="opencl",
        instead="for one row only: an NC4HW4 tensor, so that it runs on the CPU",
        types={OpType.TopKV2},
        is_in=spot.ranks_many_on_the_gpu,
    ),
    Bug(
        "a TopK of integers, which its indices need",
        "is wrong",
        where="Vulkan",
        code="vulkan",
        instead="for one row only: an NC4HW4 tensor, so that it runs on the CPU",
        types={OpType.TopKV2},
        is_in=lambda op, site: spot.ranks_on_the_gpu(op, site) and spot.on_integers(op, site),
    ),
)
# `quantize` warns of those that it was asked for.
ENCODING_HAZARDS = (
    Bug(
        "blocks that 16 does not divide",
        "crash in low-memory mode; on cores with i8mm they crash unless 8 divides them",
        where="ARM cores with plain NEON, such as Cortex-A53",
        code="low-memory",
        instead="the next block size that works",
        types={OpType.Convolution},
        is_in=with_integers(lambda grouping: grouping.has_blocks and grouping.block % 16),
    ),
    Bug(
        "4 bits with under 32 weights to a scale, or on 16n + 4 input channels",
        "crash or are wrong in low-memory mode",
        where="ARM cores with dot products, such as Cortex-A76",
        code="low-memory",
        instead="8 bits",
        types={OpType.Convolution},
        is_in=with_integers(breaks_dot_product_cores),
    ),
    Bug(
        "blocks that 32 does not divide, on a 1x1 kernel",
        "are wrong in low-memory mode",
        where="Metal",
        code="low-memory",
        instead="the next block size that works",
        types={OpType.Convolution},
        is_in=with_integers(lambda grouping: grouping.has_blocks and grouping.area == 1 and grouping.block % 32),
    ),
    Bug(
        "2 and 3 bits",
        "fail in low-memory mode; they also fail with use_mmap in the LLM engine, on any back end",
        where="OpenCL in buffer mode and Metal before the A14",
        code="width",
        types={OpType.Convolution},
        is_in=with_integers(lambda grouping: grouping.bits < 4),
    ),
    Bug(
        "4 bits",
        "are wrong in low-memory mode; use buffer mode",
        where="OpenCL in image mode",
        code="width",
        types={OpType.Convolution},
        is_in=with_integers(lambda grouping: grouping.bits == 4),
    ),
    Bug(
        "5 to 7 bits",
        "are wrong in low-memory mode; on the CPU they save only disk space, because it loads them as 8",
        where="OpenCL in buffer mode",
        code="width",
        types={OpType.Convolution},
        is_in=with_integers(lambda grouping: 4 < grouping.bits < 8),
    ),
    Bug(
        "blocks",
        "are misread, except on a plain 1x1 kernel",
        where="Vulkan's buffer build, which is not its default",
        code="vulkan",
        types={OpType.Convolution},
        is_in=spot.has_blocks_off_the_pointwise_path,
    ),
    Bug(
        "integer weights on a 1x1 kernel",
        "fail unless 4 divides the input channels",
        where="Vulkan's buffer build, which is not its default",
        code="vulkan",
        types={OpType.Convolution},
        is_in=with_integers(lambda grouping: grouping.area == 1 and grouping.inputs % 4),
    ),
    BYTE_TABLE,
)
_INT8_HAZARDS = (
    Bug(
        "a convolution with float weights between int8 tensors",
        "can crash",
        where="MNN before 3.6.1",
        code="int8",
        instead="8-bit weights",
        types=CONVOLUTIONS,
        is_in=spot.has_float_weights_in_int8,
    ),
    Bug(
        "an int8 convolution with 8n + 1 to 8n + 4 outputs",
        "is wrong in the last of an odd number of pixels",
        where="ARM cores with i8mm",
        code="int8",
        instead="more outputs, which are cut off again",
        types={OpType.Convolution},
        is_in=spot.has_outputs_that_break_i8mm,
    ),
    Bug(
        "an int8 convolution on a tensor too large for a GPU image",
        "is wrong",
        where="Vulkan, and OpenCL in image mode",
        code="int8",
        instead="that layer in float",
        types=CONVOLUTIONS,
        is_in=spot.outgrows_an_image_in_int8,
    ),
    Bug(
        "int8 arithmetic on a tensor that is not NC4HW4",
        "skips the last elements unless 4 divides their number",
        where="ARM",
        code="int8",
        instead="that op in float",
        types={OpType.BinaryOp},
        is_in=spot.has_an_int8_tail,
    ),
    Bug(
        "a maximum in int8",
        "is wrong where quantized values below and above 0 meet",
        where="x86",
        code="int8",
        instead="that op in float",
        types={OpType.Pooling},
        is_in=spot.takes_a_signed_int8_maximum,
    ),
)
# graphopt avoids these, but `check` does not look for them.
_UNDETECTED = (
    Bug(
        "a run of reshapes and permutes next to an NC4HW4 tensor",
        "can scramble the values at some shapes",
        where="any back end",
        instead="a multiplication by 1 inside the run",
        is_legalized=True,
    ),
    Bug(
        "zero padding of channels after a group that is not full, between NC4HW4 tensors",
        "can hold other values than zeros",
        where="any CPU",
        instead="a multiplication by 1 before it",
        is_legalized=True,
    ),
    Bug(
        "a large product of integers", "goes through float32", where="x86 and GPUs", instead="products of 12-bit parts"
    ),
    Bug(
        "a whole power of a negative base",
        "is undefined",
        where="Vulkan",
        instead="products, or the power of the absolute value and then the sign",
    ),
)
OPEN_BUGS = (*OP_HAZARDS, *ENCODING_HAZARDS, *_INT8_HAZARDS, *_UNDETECTED)


def bugs_in(sites: Iterable[spot.InferredSite], bugs: Sequence[Bug]) -> Iterator[tuple[Bug, str]]:
    """Each of `bugs` that some op meets, with a warning that names the op."""
    candidates, places = by_op_type(bugs), defaultdict(list)
    for site in sites:
        for op in ops_on_data(site.scope.ops):
            for bug in candidates.get(op.type, ()) if op.inputs and op.outputs else ():
                if bug.is_in(op, site):
                    places[bug.what].append(site.scope.describe(op))
    for bug in bugs:
        if found := places[bug.what]:
            # A phrase that was set off by a comma ends with one too.
            what = f"{bug.what}," if ", " in bug.what else bug.what
            advice = "; `graphopt optimize` fixes it" if bug.is_legalized else ""
            yield bug, f"on {bug.where}, {what} {bug.effect}{advice}: {some(found, 1)}"


def warnings_of(document: Document, bugs: Sequence[Bug]) -> list[str]:
    return [message for _, message in bugs_in(spot.sites_of(document.net), bugs)]
