"""Load a model, and move its weights out or in."""

from __future__ import annotations

import copy
import os
from typing import Unpack

from graphopt.analysis.options import Verify
from graphopt.errors import OptionError
from graphopt.mnn.loading import LoadOptions, PathLike
from graphopt.model import Model, ModelSource, document_of
from graphopt.save_report import SaveReport
from graphopt.storage.stream import Progress


def load(model: ModelSource, **options: Unpack[LoadOptions]) -> Model:
    """Read a model's graph from a path or from bytes, or copy a Model. Weights are read only when they are needed."""
    document = document_of(model, **options)
    return copy.copy(model) if isinstance(model, Model) else Model(document)


def externalize(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    min_elements: int | None = None,
    align: int = 1,
    verify: bool | Verify = False,
    progress: Progress | None = None,
    **options: Unpack[LoadOptions],
) -> SaveReport:
    """Move a model's weights to `output` + ".weight". Without `output`, work in place."""
    return load(model, **options).save(
        _output_path(model, output),
        external=True,
        min_elements=min_elements,
        align=align,
        verify=verify,
        progress=progress,
    )


def inline(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    verify: bool | Verify = False,
    progress: Progress | None = None,
    **options: Unpack[LoadOptions],
) -> SaveReport:
    """Bring a model's external weights back into it. Without `output`, work in place."""
    return load(model, **options).save(_output_path(model, output), external=False, verify=verify, progress=progress)


def _output_path(model: ModelSource, output: PathLike | None) -> PathLike:
    if output is not None:
        return output
    if not isinstance(model, str | os.PathLike):
        raise OptionError("a model given as bytes or as a Model needs an output path")
    return model
