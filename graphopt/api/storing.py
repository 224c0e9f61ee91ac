"""Load a model, and move its weights out or in."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Unpack

from graphopt.api.model import Model, ModelSource, document_of, save_together
from graphopt.api.reports import SaveReport, SetReport
from graphopt.errors import OptionError, path_of
from graphopt.external.reader import LoadOptions, PathLike
from graphopt.external.shared_set import shared_path
from graphopt.runtime.options import Verify
from graphopt.storage.journal import is_plain_name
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
    force: bool = False,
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
        force=force,
        progress=progress,
    )


def externalize_together(
    models: Sequence[PathLike] | Mapping[str, ModelSource],
    output: PathLike,
    shared: str,
    *,
    min_elements: int | None = None,
    align: int = 1,
    verify: bool | Verify = False,
    force: bool = False,
    progress: Progress | None = None,
    ignore_fingerprint: bool = False,
    allow_outside_paths: bool = False,
) -> SetReport:
    """Write the models into the folder `output`, with one weight file there, named `shared`, for them all.

    Paths keep their file names. A mapping gives a name for each model.
    """
    weights = shared_path(path_of(output, "the output"), shared)
    if isinstance(models, str | os.PathLike):
        models = [models]
    named = list(models.items() if isinstance(models, Mapping) else ((Path(path).name, path) for path in models))
    taken = {shared.lower()}
    for name, _ in named:
        if name.lower() in taken or not is_plain_name(name):
            raise OptionError(f"each model needs a file name of its own in {weights.parent}, and {name!r} is not one")
        taken.add(name.lower())
    if not named:
        raise OptionError("the list of models is empty")
    options = LoadOptions(ignore_fingerprint=ignore_fingerprint, allow_outside_paths=allow_outside_paths)
    loaded = {name: load(model, **options) for name, model in named}
    return save_together(loaded, weights, min_elements, align, verify, force, progress)


def inline(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    verify: bool | Verify = False,
    force: bool = False,
    progress: Progress | None = None,
    **options: Unpack[LoadOptions],
) -> SaveReport:
    """Bring a model's external weights back into it. Without `output`, work in place."""
    return load(model, **options).save(
        _output_path(model, output), external=False, verify=verify, force=force, progress=progress
    )


def _output_path(model: ModelSource, output: PathLike | None) -> PathLike:
    if output is not None:
        return output
    if not isinstance(model, str | os.PathLike):
        raise OptionError("a model given as bytes or as a Model needs an output path")
    return model
