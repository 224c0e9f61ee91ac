"""DFT and STFT."""

from graphopt.frontends.onnx.node import Node, lowers
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import arange, cut, gather, length, move_axis, reshape, unsqueeze
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import equal, exact_product, to_float
from graphopt.graph.ops.fourier import LONGEST_FRAME, fourier_terms, with_length

_LIMITS = f"Frames of up to {LONGEST_FRAME:,} samples"


@lowers("DFT", limits=f"{_LIMITS}; constant `axis`")
def fourier_transform(node: Node) -> Tensor:
    given = node.given("axis", 2) or constant(1 if node.opset < 20 else -2)
    axis, wanted = node[0].axis(given.ints("axis")[0]), node.optional(1)
    inverse, one_sided = bool(node.attribute("inverse", 0)), bool(node.attribute("onesided", 0))
    x = move_axis(node[0], axis, -2)
    size = reshape(wanted, []) if wanted else (length(x, -2) - 1) * 2 if inverse and one_sided else length(x, -2)
    if inverse and one_sided:  # each term but the first and the middle one stands for its mirror image too
        x = with_length(x, size / 2 + 1)
        at = arange(0, length(x, -2))
        x = x * unsqueeze(to_float(2 - equal(at * 2 % size, 0)), [1])
        y = cut(fourier_terms(x, size, size, inverse), -1, 0, 1)
    else:
        y = fourier_terms(with_length(x, size) if wanted else x, size, size / 2 + 1 if one_sided else size, inverse)
    return move_axis(y / to_float(size) if inverse else y, -2, axis)


@lowers("STFT", limits=_LIMITS)
def short_time_transform(node: Node) -> Tensor:
    x, hop, window, given = node[0], reshape(node[1], []), node.optional(2), node.optional(3)
    x = unsqueeze(x, [2]) if x.rank == 2 else x  # as PyTorch exports it
    size = reshape(given, []) if given else length(window, 0) if window else length(x, 1)
    starts = exact_product(arange(0, (length(x, 1) - size) / hop + 1), hop)
    frames = gather(x, unsqueeze(starts, [1]) + arange(0, size), 1)
    frames = frames * unsqueeze(window, [1]) if window else frames
    return fourier_terms(frames, size, size / 2 + 1 if node.attribute("onesided", 1) else size)
