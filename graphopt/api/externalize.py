"""Move a model's weights out, or back in."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from graphopt.api.options import SaveOptions
from graphopt.api.reports import SaveReport, SetReport
from graphopt.api.save import save, save_together
from graphopt.api.signature import public
from graphopt.api.state import ModelSource, state_of
from graphopt.errors import OptionError, option, path_of
from graphopt.files.load import LoadOptions
from graphopt.options import PathLike
from graphopt.storage.journal import is_plain_name
from graphopt.storage.stream import Progress


@public(saving=SaveOptions.without("external"), loading=LoadOptions)
def externalize(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    saving: SaveOptions,
    loading: LoadOptions,
    progress: Progress | None = None,
) -> SaveReport:
    """Move a model's weights into the file `output` + ".weight", where MNN finds them.

    Args:
        model: A path, bytes or a Model.
        output: Where to write the model. Without it, the file `model` is replaced.
        progress: Called with a label, the work done and the total.

    Returns:
        A SaveReport.

    Raises:
        FormatError: The model is damaged, or is not an MNN model.
        WeightFileError: Its present weight file is missing or wrong.
        FileError: A file cannot be read, or may not be replaced.
        VerificationError: The result differs from the input.
    """
    return save(state_of(model, loading), _output_path(model, output), replace(saving, external=True), progress)


@public(saving=SaveOptions.pick("force", "verify"), loading=LoadOptions)
def inline(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    saving: SaveOptions,
    loading: LoadOptions,
    progress: Progress | None = None,
) -> SaveReport:
    """Bring a model's external weights back into it.

    Args:
        model: A path, bytes or a Model.
        output: Where to write the model. Without it, the file `model` is replaced, and its weight file is removed.
        progress: Called with a label, the work done and the total.

    Returns:
        A SaveReport.

    Raises:
        WeightFileError: The weight file is missing or wrong.
        LimitError: The result would be 2 GiB or more.
        FileError: A file cannot be read, or may not be replaced.
        VerificationError: The result differs from the input.
    """
    return save(state_of(model, loading), _output_path(model, output), replace(saving, external=False), progress)


@public(saving=SaveOptions.without("external"), loading=LoadOptions.without("weights"))
def externalize_together(
    models: Iterable[PathLike] | Mapping[str, ModelSource],
    output: PathLike,
    shared: str,
    *,
    saving: SaveOptions,
    loading: LoadOptions,
    progress: Progress | None = None,
) -> SetReport:
    """Give several models one weight file, which holds equal weights once. The app must name that file to MNN.

    Args:
        models: Paths, which keep their file names; or a mapping from file names to paths, bytes or Models.
        output: The folder to write into.
        shared: The name of the weight file, such as "all.weight".
        progress: Called with a label, the work done and the total.

    Returns:
        A SetReport, with a SaveReport for each model.

    Raises:
        OptionError: Two models have one name, or `shared` is not a usable name.
        UnsupportedError: A model is that of an LLM folder.
        FileError: A file cannot be read, or may not be replaced.
    """
    weights = _shared_path(path_of(output, "the output"), shared)
    named, taken = _named(models), {shared.lower()}
    for name, _ in named:
        if not isinstance(name, str) or name.lower() in taken or not is_plain_name(name):
            raise OptionError(f"each model needs a file name of its own in {weights.parent}, and {name!r} is not one")
        taken.add(name.lower())
    if not named:
        raise OptionError("the list of models is empty")
    return save_together({name: state_of(model, loading) for name, model in named}, weights, saving, progress)


def _named(models: Iterable[PathLike] | Mapping[str, ModelSource]) -> list[tuple[str, ModelSource]]:
    if isinstance(models, Mapping):
        return list(models.items())
    is_one = isinstance(models, str | bytes) or not isinstance(models, Iterable)
    paths = [path_of(path, "each model of a list") for path in ([models] if is_one else models)]  # type: ignore[arg-type]
    return [(path.name, path) for path in paths]


def _shared_path(folder: Path, name: object) -> Path:
    is_name = isinstance(name, str) and is_plain_name(name)
    if not is_name or not str(name).endswith(".weight") or str(name).lower().endswith(".mnn.weight"):
        raise OptionError(
            f"{option('shared')} must be a file name such as all.weight, not {name!r}. "
            "A name that ends in .mnn.weight belongs to one model"
        )
    return folder / str(name)


def _output_path(model: ModelSource, output: PathLike | None) -> PathLike:
    if output is not None:
        return output
    if not isinstance(model, str | os.PathLike):
        raise OptionError("a model that is given as bytes or as a Model needs an `output` path")
    return model
