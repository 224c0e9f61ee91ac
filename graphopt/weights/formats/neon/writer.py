"""NEON text: a chain of dense layers and GRUs, one float32 a line, written as the integer with the same bits."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np

from graphopt.errors import OptionError, UnsupportedError, naming, option
from graphopt.mnn.values import Array, array_values
from graphopt.storage.overwrite import head_of
from graphopt.text import some_names
from graphopt.weights.destination import Destination
from graphopt.weights.formats.neon.from_mnn import mnn_stages
from graphopt.weights.formats.neon.from_torch import torch_stages
from graphopt.weights.formats.neon.stage import ACTIVATIONS, Stage
from graphopt.weights.selection import matches
from graphopt.weights.tensors import TensorSet

_BLOCK = 10
_DENSE, _GRU = 1, 2
_ANY_CHANNELS = 0  # the layer runs on each channel that it is given


def _objection(path: Path) -> str | None:
    """The first block has two zeros, three sizes and five more zeros."""
    is_ours = re.match(rb"(0\r?\n){2}(1\d{9}\r?\n){3}(0\r?\n){5}", head_of(path, 128))
    return None if is_ours else "it is not a NEON text file"


def write(source: TensorSet, destination: Destination, activations: Mapping[str, str]) -> list[Path]:
    path, progress = destination.path, destination.progress
    with naming(source.name):
        stages = mnn_stages(source) if source.document else torch_stages(source)
        _set_activations(stages, activations)
        _check_chain(stages)
    if unknown := [stage.name for stage in stages if stage.activation is None]:
        source.notes.append(
            f"{some_names(unknown)} got no activation, as the source has no graph; set one with {option('activations')}"
        )
    with destination.open(source, _objection) as file:
        file.writelines(_lines(_header(stages)))
        for done, stage in enumerate(stages, 1):
            for part in stage.parts():
                file.writelines(_lines(np.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, -part.shape[-1] % 4)])))
            if progress:
                progress(f"Writing {path.name}", done, len(stages))
    return [path]


def _set_activations(stages: list[Stage], activations: Mapping[str, str]) -> None:
    dense = [stage for stage in stages if not stage.is_gru]
    for pattern, activation in activations.items():
        if activation not in ACTIVATIONS:
            raise OptionError(f"{option('activations')} takes {', '.join(ACTIVATIONS)}, not '{activation}'")
        chosen = [stage for stage in dense if matches(stage.name, pattern)]
        if not chosen:
            names = some_names(stage.name for stage in dense) or "none"
            raise OptionError(
                f"{option('activations')} '{pattern}' matches none of the dense layers, which are {names}"
            )
        for stage in chosen:
            stage.activation = activation


def _check_chain(stages: list[Stage]) -> None:
    if not stages:
        raise UnsupportedError("it has no dense layer or GRU for the NEON text to hold")
    for first, second in pairwise(stages):
        if first.outputs != second.inputs:
            raise UnsupportedError(
                f"the NEON text is a chain, but '{first.name}' gives {first.outputs} values and '{second.name}' takes "
                f"{second.inputs}; name the layers in order, with {option('layers')}"
            )


def _header(stages: list[Stage]) -> Array:
    blocks = [[_ANY_CHANNELS, _ANY_CHANNELS, stages[0].inputs, stages[-1].outputs, len(stages)]]
    for stage in stages:
        sizes, activation = [_ANY_CHANNELS, stage.inputs, stage.outputs], ACTIVATIONS.index(stage.activation or "none")
        blocks.append([_GRU, *sizes, activation] if stage.is_gru else [_DENSE, *sizes, 1, activation])
    return np.array([block + [0] * (_BLOCK - len(block)) for block in blocks], np.float32)


def _lines(values: Array) -> Iterator[bytes]:
    for block in array_values(values).chunks():
        yield ("\n".join(map(str, block.view(np.int32).tolist())) + "\n").encode()
