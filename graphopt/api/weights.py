"""List weights, get them out of a model, and put them into one."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphopt.api.options import SaveOptions
from graphopt.api.reports import SaveReport
from graphopt.api.save import refuse_early, save
from graphopt.api.signature import public
from graphopt.api.state import HasState, ModelSource, document_of, state_of
from graphopt.errors import OptionError, naming, option, path_of
from graphopt.external.weight_files import default_weight_path
from graphopt.files.load import LoadOptions
from graphopt.files.save import model_path_for
from graphopt.files.tflite_file import is_tflite
from graphopt.options import FLAG, NAMES, TEXT, Kind, Options, PathLike, declare, instance_of, option_group, pairs
from graphopt.storage.overwrite import OverwritePolicy, no_objection
from graphopt.storage.stream import Progress
from graphopt.weights.exporter import DTYPES, FORMATS, LAYOUTS, Export, format_of
from graphopt.weights.formats import mnn
from graphopt.weights.listing import describe
from graphopt.weights.reports import ExportReport, Filled, WeightsReport
from graphopt.weights.selection import select
from graphopt.weights.sources import open_source
from graphopt.weights.tensors import TensorSet


@dataclass(frozen=True)
class ImportReport:
    source: str
    matched_by: str  # "name" or "order"
    filled: list[Filled]
    not_filled: list[str]
    not_used: list[str]
    notes: list[str]
    saved: SaveReport


@option_group("Tensors")
class WeightOptions(Options):
    layers: tuple[str, ...] = declare(NAMES, "Only the tensors or layers that match.", default=(), metavar="GLOB")
    statistics: bool = declare(
        FLAG, "Read the values, and report their range, mean and spread.", default=False, flag="--stats"
    )
    format: str | None = declare(TEXT, "The format, if the output's extension does not say.", choices=FORMATS)
    layout: str = declare(
        TEXT, "nhwc moves the channels of four-dimensional tensors last.", default="nchw", choices=LAYOUTS
    )
    dtype: str | None = declare(TEXT, "The type to write float tensors in.", choices=DTYPES)
    activations: Mapping[str, str] = declare(
        pairs("GLOB=NAME"),
        "For the neon format: the activation that follows these dense layers, such as fc1=relu.",
        default={},
        flag="--activation",
    )
    map: PathLike | Mapping[str, Any] | None = declare(
        Kind("a path or a mapping", instance_of(str, os.PathLike, Mapping), str, "FILE.json"),
        "A map that renames, transposes or joins tensors, or gives their values.",
    )


@public(options=WeightOptions.pick("layers", "statistics"), loading=LoadOptions)
def list_weights(
    source: ModelSource, *, options: WeightOptions, loading: LoadOptions, progress: Progress | None = None
) -> WeightsReport:
    """Describe the tensors of a model or of a file of weights. Only `statistics` reads their values.

    Args:
        source: A Model, or a file in any format that graphopt reads, such as .mnn, .onnx, .safetensors or .npz.
        progress: Called with a label, the work done and the total.

    Returns:
        A WeightsReport.

    Raises:
        FormatError: The file is damaged, or in no known format.
        OptionError: `layers` matches nothing.
    """
    tensors = _tensors_of(source, loading)
    if options.layers:
        select(tensors, options.layers, whole_layers=False)
    return describe(tensors, statistics=options.statistics, progress=progress)


@public(options=WeightOptions.without("statistics", "map"), saving=SaveOptions.pick("force"), loading=LoadOptions)
def export_weights(
    source: ModelSource,
    output: PathLike,
    *,
    options: WeightOptions,
    saving: SaveOptions,
    loading: LoadOptions,
    progress: Progress | None = None,
) -> ExportReport:
    """Write the tensors of a model or of a file of weights, decoded, in another format.

    Args:
        source: As for `list_weights`.
        output: Where to write. Its extension gives the format: .safetensors, .npz, .txt, .vec4, or none for raw.
        progress: Called with a label, the work done and the total.

    Returns:
        An ExportReport.

    Raises:
        UnsupportedError: The format cannot hold these tensors.
        FileError: A file cannot be read, or may not be replaced.
    """
    path = path_of(output, "the output")
    activations = {pattern: name.strip().lower() for pattern, name in options.activations.items()}
    format = options.format or format_of(path)
    export = Export(path, format, options.layers, options.layout, options.dtype, activations, saving.force)
    return export.run(_tensors_of(source, loading), progress)


@public(options=WeightOptions.pick("map"), saving=SaveOptions.pick("force"), loading=LoadOptions)
def import_weights(
    model: ModelSource,
    source: ModelSource,
    output: PathLike,
    *,
    options: WeightOptions,
    saving: SaveOptions,
    loading: LoadOptions,
    progress: Progress | None = None,
) -> ImportReport:
    """Put the tensors of `source` into a model, and save it. Each takes the encoding of the one that it replaces.

    Args:
        model: A path, bytes or a Model. `weights` is its weight file.
        source: As for `list_weights`. Tensors are paired by name, or by order for a raw folder.
        output: Where to write the model.
        progress: Called with a label, the work done and the total.

    Returns:
        An ImportReport.

    Raises:
        OptionError: No tensor matches, or a shape does not fit.
        FileError: A file cannot be read, or may not be replaced.
    """
    from graphopt.weights.importer import import_tensors
    from graphopt.weights.map_file import map_of, read_map

    path, given = path_of(output, "the output"), options.map
    map_path = None if given is None or isinstance(given, Mapping) else Path(given)
    rules = map_of(given) if isinstance(given, Mapping) else read_map(map_path) if map_path else {}
    state, tensors = state_of(model, loading), _tensors_of(source, replace(loading, weights=None))

    # What belongs to the model too is for `save` to guard, since it may be replaced in place.
    own = state.document.source.files
    needed = [file.path for file in tensors.files if not any(each.is_at(file.path) for each in own)]
    policy = OverwritePolicy(force=True, inputs=dict.fromkeys([*needed, *filter(None, [map_path])], "this import"))
    if (place := model_path_for(state.document, path)).name:
        for target in (place, default_weight_path(place)):
            policy.check(target, no_objection)
    refuse_early(state, path, saving)
    imported = import_tensors(state.document, tensors, rules, progress)
    return ImportReport(tensors.name, *imported, saved=save(state, path, saving, progress))


def _tensors_of(source: ModelSource, loading: LoadOptions) -> TensorSet:
    if is_tflite(source):
        from graphopt.frontends.tflite.model import TfliteModel
        from graphopt.frontends.tflite.tensors import tensors_of

        model = TfliteModel(source)
        if loading.weights is not None:
            raise OptionError(f"{option('weights')} names the weight file of an MNN model, and {model.name} is not one")
        with naming(model.name):
            return tensors_of(model)
    return mnn.read(document_of(source, loading)) if isinstance(source, HasState) else open_source(source, loading)
