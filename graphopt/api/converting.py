"""Turn an ONNX model into an MNN one."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from graphopt.analysis.options import Verify
from graphopt.mnn.loading import PathLike
from graphopt.mnn.releases import DEFAULT_FLOOR, Release
from graphopt.model import Model, SaveReport
from graphopt.storage.stream import Progress

if TYPE_CHECKING:
    from onnx import ModelProto


def from_onnx(
    model: PathLike | ModelProto,
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    min_runtime: str | None = None,
) -> Model:
    """Lower an ONNX model to plain MNN ops, or raise UnsupportedError with every node that cannot be.

    The result is not optimised, and its weights stay in the ONNX files until it is saved.
    `input_shapes` replaces the shapes that inputs declare; -1 leaves a dimension open.
    """
    from graphopt.onnx_import.importer import import_onnx

    source = Path(model) if isinstance(model, str | os.PathLike) else model
    floor = DEFAULT_FLOOR if min_runtime is None else Release.parse(min_runtime)
    return Model(import_onnx(source, input_shapes or {}, floor), min_runtime)


def convert(
    model: PathLike | ModelProto,
    output: PathLike,
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    optimize: bool = True,
    min_runtime: str | None = None,
    external: bool | None = None,
    min_elements: int | None = None,
    align: int = 1,
    verify: bool | Verify = False,
    progress: Progress | None = None,
) -> SaveReport:
    """Convert, optimise and save. Unless `external` says, the result is external if the ONNX model's data is."""
    return converted(model, input_shapes or {}, optimize, min_runtime).save(
        output,
        external=external,
        min_elements=min_elements,
        align=align,
        verify=at_fixed_shapes(verify),
        progress=progress,
    )


def converted(
    model: PathLike | ModelProto, input_shapes: Mapping[str, Sequence[int]], optimize: bool, min_runtime: str | None
) -> Model:
    result = from_onnx(model, input_shapes=input_shapes, min_runtime=min_runtime)
    if optimize:
        result.optimize(input_shapes=_fixed(input_shapes))
    return result


def at_fixed_shapes(verify: bool | Verify) -> bool | Verify:
    """A shape that opens a dimension says nothing of the size to run at."""
    return replace(verify, input_shapes=_fixed(verify.input_shapes)) if isinstance(verify, Verify) else verify


def _fixed(shapes: Mapping[str, Sequence[int]]) -> dict[str, Sequence[int]]:
    return {name: shape for name, shape in shapes.items() if -1 not in shape}
