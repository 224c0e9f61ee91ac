"""A raw folder for shaders, which keep four channels in a texel."""

from pathlib import Path

from graphopt.errors import UnsupportedError
from graphopt.weights.destination import Destination
from graphopt.weights.formats.channel_blocks import in_blocks
from graphopt.weights.formats.raw import RawFile, layer_entries, write_folder
from graphopt.weights.reports import LeftOut
from graphopt.weights.tensors import TensorSet


def keep_what_fits(source: TensorSet, *, chosen: bool) -> None:
    """Drop all but the plain convolutions. If the user has `chosen` anything else, that is an error."""
    reasons = dict.fromkeys(source.tensors, "it is not part of a convolution")
    fitting = []
    for layer in source.layers:
        bias = source.tensors[layer.bias] if layer.bias else None
        if len(source.tensors[layer.weight].shape) > 4 or (bias and bias.shape != (layer.outputs,)):
            layer = layer._replace(special_case="its shape is not that of a 2-D convolution")
        if layer.special_case:
            reasons |= {name: layer.special_case for name in (layer.weight, layer.bias) if name}
        else:
            fitting.append(layer)
    kept = {name for layer in fitting for name in (layer.weight, layer.bias)}
    dropped = [LeftOut(name, reason) for name, reason in reasons.items() if name not in kept]
    if dropped and (chosen or not fitting):
        raise UnsupportedError(f"{source.name}: vec4 cannot hold '{dropped[0].name}': {dropped[0].reason}")
    source.tensors = {name: tensor for name, tensor in source.tensors.items() if name in kept}
    source.layers = fitting
    source.left_out += dropped


def write(source: TensorSet, destination: Destination) -> list[Path]:
    entries = [RawFile(name, shape, in_blocks(name, tensor)) for name, shape, tensor in layer_entries(source)]
    return write_folder(source, "vec4", entries, destination)
