"""Extract a part of a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from graphopt.api.options import SaveOptions
from graphopt.api.reports import SaveReport
from graphopt.api.save import refuse_early, save
from graphopt.api.signature import public
from graphopt.api.state import ModelSource, ModelState, state_of
from graphopt.files.load import LoadOptions
from graphopt.options import TENSORS, PathLike, declare, option_group, pairs
from graphopt.runtime.options import ShapeOptions
from graphopt.storage.stream import Progress

if TYPE_CHECKING:
    from graphopt.inference import Fact
    from graphopt.passes.reports import CutReport


@option_group("The part to keep")
class CutOptions(ShapeOptions):
    inputs: tuple[str, ...] = declare(TENSORS, "Start from these tensors. By default, the model's inputs.", default=())
    outputs: tuple[str, ...] = declare(TENSORS, "End at these tensors. By default, the model's outputs.", default=())
    rename: Mapping[str, str] = declare(pairs("OLD=NEW"), "Give a tensor another name.", default={})


@public(part=CutOptions, saving=SaveOptions, loading=LoadOptions)
def cut(
    model: ModelSource,
    output: PathLike,
    *,
    part: CutOptions,
    saving: SaveOptions,
    loading: LoadOptions,
    progress: Progress | None = None,
) -> SaveReport:
    """Keep only the ops that compute some tensors from others, and save them as a model.

    If only a run can tell what a new input holds, the model is run, on inputs of `input_shapes`.

    Args:
        model: A path, bytes or a Model.
        output: Where to write the part.
        progress: Called with a label, the work done and the total.

    Returns:
        A SaveReport, with a CutReport in its field `cut`.

    Raises:
        OptionError: A tensor is not in the model, or the outputs need more than the inputs.
        FileError: A file cannot be read, or may not be replaced.
        VerificationError: The part differs from the same tensors of the whole.
    """
    state = state_of(model, loading)
    refuse_early(state, output, saving)
    report = cut_state(state, part)
    return replace(save(state, output, saving, progress), cut=report)


def cut_state(state: ModelState, options: CutOptions) -> CutReport:
    from graphopt.passes.cut import cut
    from graphopt.runtime.probe import probe

    # The shapes that the state keeps are those of the whole model's inputs.
    shapes = options.input_shapes if state.is_cut else {**state.input_shapes, **options.input_shapes}

    def ask_the_runtime(names: list[str]) -> dict[str, Fact]:
        return probe(state.document, names, shapes)

    report = cut(state.program, list(options.inputs), list(options.outputs), options.rename, ask_the_runtime)
    if not state.is_cut:
        state.input_shapes = shapes
    old_names = state.old_names or {}
    state.old_names = {**old_names, **{new: old_names.get(old, old) for old, new in options.rename.items()}}
    return report
