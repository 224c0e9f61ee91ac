"""List weights, get them out of a model, and put them into one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from graphopt.api.model import Model, ModelSource, document_of
from graphopt.api.reports import SaveReport
from graphopt.api.storing import load
from graphopt.errors import path_of
from graphopt.external.reader import LoadOptions, PathLike
from graphopt.external.weight_files import default_weight_path
from graphopt.external.writer import place_for
from graphopt.storage.overwrite import OverwritePolicy, no_objection
from graphopt.storage.stream import Progress
from graphopt.weights.exporter import Export, format_of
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


def list_weights(
    source: ModelSource,
    *,
    layers: str | Sequence[str] = (),
    statistics: bool = False,
    progress: Progress | None = None,
    **options: Unpack[LoadOptions],
) -> WeightsReport:
    """Describe the tensors of a model or a weight file. Only `statistics` reads their values."""
    tensors = _tensors_of(source, **options)
    if layers:
        select(tensors, _patterns(layers), whole_layers=False)
    return describe(tensors, statistics=statistics, progress=progress)


def export_weights(
    source: ModelSource,
    output: PathLike,
    *,
    format: str | None = None,
    layers: str | Sequence[str] = (),
    layout: str = "nchw",
    dtype: str | None = None,
    activations: Mapping[str, str] | None = None,
    force: bool = False,
    progress: Progress | None = None,
    **options: Unpack[LoadOptions],
) -> ExportReport:
    """Write the tensors of `source`, decoded, one at a time. Without `format`, the ending of `output` decides."""
    path = path_of(output, "the output")
    export = Export(path, format or format_of(path), _patterns(layers), layout, dtype, activations or {}, force)
    return export.run(_tensors_of(source, **options), progress)


def import_weights(
    model: ModelSource,
    source: ModelSource,
    output: PathLike,
    *,
    map: PathLike | Mapping[str, Any] | None = None,
    force: bool = False,
    progress: Progress | None = None,
    **options: Unpack[LoadOptions],
) -> ImportReport:
    """Write `model` to `output` with the tensors of `source` in it, each in the encoding of the one it replaces.

    `map` is a map file, or what its `tensors` would hold. `weights` is the weight file of `model`.
    """
    from graphopt.weights.importer import import_tensors
    from graphopt.weights.map_file import map_of, read_map

    path, map_path = path_of(output, "the output"), None if map is None or isinstance(map, Mapping) else Path(map)
    rules = map_of(map) if isinstance(map, Mapping) else read_map(map_path) if map_path else {}
    loaded = load(model, **options)
    document = document_of(loaded)
    tensors = _tensors_of(source, **(options | {"weights": None}))

    # What belongs to the model too is for `save` to guard, since it may be replaced in place.
    needed = [file.path for file in tensors.files if not any(own.is_at(file.path) for own in document.sources)]
    policy = OverwritePolicy(force=True, inputs=dict.fromkeys([*needed, *filter(None, [map_path])], "this import"))
    if (place := place_for(document, path)).name:
        for target in (place, default_weight_path(place)):
            policy.check(target, no_objection)
    loaded._refuse_unwritable(path, force=force)
    imported = import_tensors(document, tensors, rules, progress)
    return ImportReport(tensors.name, *imported, saved=loaded.save(path, force=force, progress=progress))


def _tensors_of(source: ModelSource, **options: Unpack[LoadOptions]) -> TensorSet:
    return mnn.read(document_of(source, **options)) if isinstance(source, Model) else open_source(source, **options)


def _patterns(layers: str | Sequence[str]) -> Sequence[str]:
    return [layers] if isinstance(layers, str) else layers
