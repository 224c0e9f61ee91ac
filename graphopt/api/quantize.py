"""Store a model's weights in fewer bits, or in more."""

from __future__ import annotations

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from graphopt.api.options import CalibrationOptions, ModelOptions, SaveOptions
from graphopt.api.quantize_llm import quantize_embedding_folder, quantize_language_model
from graphopt.api.reports import SaveReport
from graphopt.api.save import refuse_early, save
from graphopt.api.signature import public
from graphopt.api.state import ModelSource, ModelState, fixed_shapes, state_of
from graphopt.errors import OptionError, option, path_of
from graphopt.files.load import LoadOptions
from graphopt.options import PathLike
from graphopt.quantization.options import QuantizeOptions
from graphopt.storage.atomic_write import atomic_write
from graphopt.storage.journal import recover
from graphopt.storage.overwrite import OverwritePolicy, head_of
from graphopt.storage.payload import Memory
from graphopt.storage.stream import Progress

if TYPE_CHECKING:
    from graphopt.quantization.reports import QuantizeReport


@public(
    "bits",
    options=QuantizeOptions,
    samples=CalibrationOptions,
    target=ModelOptions,
    saving=SaveOptions,
    loading=LoadOptions,
)
def quantize(
    model: ModelSource,
    output: PathLike,
    *,
    options: QuantizeOptions,
    samples: CalibrationOptions,
    target: ModelOptions,
    saving: SaveOptions,
    loading: LoadOptions,
    progress: Progress | None = None,
) -> SaveReport:
    """Encode a model's weights anew, and save it. Any encoding can be turned into any other.

    Give `bits`, `int8`, `fp16`, `fp32`, `max_error`, `max_size` or `recipe`. Integer weights are calibrated, on made-up
    samples if there are no others, and the result is measured. `plain` skips both.

    Args:
        model: A path, bytes or a Model.
        output: Where to write the result.
        progress: Called with a label, the work done and the total.

    Returns:
        A SaveReport, with a QuantizeReport in its field `quantize`.

    Raises:
        OptionError: The options do not go together, or the samples do not fit the model.
        UnsupportedError: A target for the error, the size or the MNN release cannot be met.
        RunError: The model cannot be run, and is not safe to quantize unmeasured.
        FileError: A file cannot be read, or may not be replaced.
        VerificationError: The result differs too much from the input.
    """
    state = state_of(model, loading)
    refuse_early(state, output, saving)
    return quantize_and_save(state, output, options, samples, target, saving, progress)


def quantize_and_save(
    state: ModelState,
    output: PathLike,
    options: QuantizeOptions,
    samples: CalibrationOptions,
    target: ModelOptions,
    saving: SaveOptions,
    progress: Progress | None,
) -> SaveReport:
    if options.max_size is not None and (saving.align != 1 or saving.min_elements is not None):
        raise OptionError(f"{option('max_size')} cannot be used with {option('align')} or {option('min_elements')}")
    recipe = _recipe_path(options.save_recipe, output)
    with ExitStack() as stack:
        if recipe:  # its place is taken before minutes of work
            policy = OverwritePolicy(force=saving.force)
            write = stack.enter_context(atomic_write(recipe, policy))
            policy.check(recipe, _recipe_objection)
        report = quantize_state(state, options, samples, target, saving.external, progress)
        if recipe:
            write.write(recipe.name, [Memory(report.recipe.encode())], _recipe_objection)
        saved = save(state, output, saving, progress, write.follow if recipe else None)
    return replace(saved, quantize=report)


def _recipe_path(given: PathLike | None, output: PathLike) -> Path | None:
    if given is None:
        return None
    if Path(given).suffix.lower() != ".toml":
        raise OptionError(f"{option('save_recipe')} takes a file name that ends in .toml")
    if os.path.realpath(given).lower() == os.path.realpath(output).lower():
        raise OptionError(f"{option('save_recipe')} names the same file as the output")
    return Path(given)


def _recipe_objection(path: Path) -> str | None:
    from graphopt.quantization.recipe import MAX_RECIPE_BYTES, is_saved_recipe

    return None if is_saved_recipe(head_of(path, MAX_RECIPE_BYTES)) else "it is not a recipe that graphopt saved"


def quantize_state(
    state: ModelState,
    options: QuantizeOptions,
    samples: CalibrationOptions,
    target: ModelOptions,
    external: bool | None,
    progress: Progress | None,
) -> QuantizeReport:
    """`external` says how the model will be saved, which a search for a size must know."""
    from graphopt.compat.devices import ENCODING_HAZARDS, warnings_of
    from graphopt.llm.embedding import is_embedding_folder
    from graphopt.llm.texts import is_text
    from graphopt.quantization.calibration_set import InputHints
    from graphopt.quantization.pipeline import no_progress, quantize

    calibration = state.take_samples(samples, target.input_shapes, may_make_up=not options.plain)
    state.require_runtime(target.min_runtime)
    if options.recipe is not None:
        recover(path_of(options.recipe, "the recipe"))
    if options.plain and calibration is not None:
        raise OptionError(f"{option('plain')} runs nothing, so it cannot be used with {option('calibration')}")
    progress = progress or no_progress
    is_on_text = state.document.companions and (calibration is None or is_text(samples.calibration))
    if is_on_text and is_embedding_folder(state.document):
        outcome = quantize_embedding_folder(state, options, samples, state.is_external(external), progress)
    elif is_on_text:
        outcome = quantize_language_model(state, options, samples, state.is_external(external), progress)
    else:
        outcome = quantize(
            state.program,
            options,
            calibration,
            hints=InputHints(samples.preprocessing, fixed_shapes({**state.input_shapes, **target.input_shapes})),
            is_float16_safe=state.is_float16_safe,
            min_runtime=state.min_runtime,
            external=state.is_external(external),
            progress=progress,
        )
    state.program, report, expected_error, made_up = outcome
    state.expect_error(expected_error, is_pooled=report.output_error is not None)
    state.expect_by_metric(options.metric, report.max_error or report.output_error)
    if not state.is_cut:
        state.made_up = made_up or state.made_up
        state.input_shapes = {**state.input_shapes, **target.input_shapes}
    state.refuse_newer_features()
    return replace(report, notes=[*report.notes, *warnings_of(state.document, ENCODING_HAZARDS)])
