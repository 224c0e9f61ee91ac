"""Turn an ONNX or TFLite model into an MNN one, and a checkpoint into an LLM folder."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from graphopt.api.checkpoint_folders import folders_of, refuse_adapters
from graphopt.api.cut import CutOptions, cut_state
from graphopt.api.model import Model
from graphopt.api.optimize import OptimizeOptions, optimize_state, take_pixels
from graphopt.api.options import CalibrationOptions, ModelOptions, SaveOptions
from graphopt.api.quantize import quantize_and_save
from graphopt.api.quantize_llm import with_checkpoint_defaults
from graphopt.api.reports import SaveReport
from graphopt.api.save import refuse_early, save
from graphopt.api.signature import public
from graphopt.api.state import ModelState, fixed_shapes, state_of
from graphopt.errors import OptionError, naming, option, path_of
from graphopt.files.load import LoadOptions
from graphopt.files.tflite_file import is_tflite, refuse_false_tflite
from graphopt.frontends.huggingface.repository_name import repository_of
from graphopt.llm.folder import MODULES, is_checkpoint
from graphopt.mnn.metadata import label
from graphopt.mnn.version import DEFAULT_MIN_RUNTIME, NEWEST
from graphopt.options import FLAG, PATH, TENSORS, TEXT, Options, PathLike, PathOrBytes, declare, option_group, pairs
from graphopt.quantization.options import QuantizeOptions
from graphopt.storage.atomic_write import refuse_unwritable
from graphopt.storage.stream import Progress

if TYPE_CHECKING:
    from onnx import ModelProto

_FOR_CHECKPOINTS_TOO = {"calibration", "min_runtime", "optimize", "biz_code", "metadata", "lora"}


@option_group("Conversion")
class ConvertOptions(Options):
    outputs: tuple[str, ...] = declare(TENSORS, "Convert only what these tensors need.", default=())
    optimize: bool = declare(
        FLAG,
        "Optimize the result, which is the default.",
        default=True,
        off_flag="--no-optimize",
        off_help="Write the ops without optimizing them.",
    )
    biz_code: str | None = declare(TEXT, "The model's bizCode. The default is graphopt.")
    lora: PathLike | None = declare(
        PATH, "Merge this PEFT adapter into a checkpoint: a folder, or OWNER/NAME on the hub.", metavar="ADAPTER"
    )
    metadata: Mapping[str, str] = declare(
        pairs("KEY=VALUE", lambda text, sign: text.split(sign, 1)), "Add to the model's metadata.", default={}
    )


@public(options=ConvertOptions.pick("outputs"), target=ModelOptions, loading=LoadOptions.pick("allow_outside_paths"))
def from_onnx(
    model: PathOrBytes | ModelProto, *, options: ConvertOptions, target: ModelOptions, loading: LoadOptions
) -> Model:
    """Convert an ONNX model to plain MNN ops, without optimizing them. Its weights stay in the ONNX files.

    `input_shapes` replaces the shapes that the inputs declare; -1 makes a dimension dynamic.

    Args:
        model: A path, bytes or an `onnx.ModelProto`.

    Returns:
        A Model.

    Raises:
        FormatError: The model is damaged, or is not valid ONNX.
        UnsupportedError: Some nodes cannot be converted faithfully. The message names them all.
    """
    return Model(_from_onnx(model, options, target, loading))


def _from_onnx(
    model: PathOrBytes | ModelProto, options: ConvertOptions, target: ModelOptions, loading: LoadOptions
) -> ModelState:
    from graphopt.frontends.onnx.importer import import_onnx
    from graphopt.frontends.onnx.model import OnnxModel, name_of

    with naming(name_of(model)):
        source = OnnxModel(model, allow_outside_paths=loading.allow_outside_paths)
        if options.outputs:
            source.keep_only(list(options.outputs))
        state = ModelState(import_onnx(source, target.input_shapes, target.min_runtime or DEFAULT_MIN_RUNTIME))
    state.input_shapes = fixed_shapes(target.input_shapes)
    state.require_runtime(target.min_runtime)
    return state


def _imported(
    model: PathOrBytes | ModelProto, options: ConvertOptions, target: ModelOptions, loading: LoadOptions
) -> ModelState:
    if not is_tflite(model):
        refuse_false_tflite(model)
        return _from_onnx(model, options, target, loading)
    from graphopt.frontends.tflite.importer import import_tflite
    from graphopt.frontends.tflite.model import TfliteModel

    source = TfliteModel(model)
    with naming(source.name):
        if options.outputs:
            source.keep_only(options.outputs)
        state = ModelState(import_tflite(source, target.input_shapes, target.min_runtime or DEFAULT_MIN_RUNTIME))
    state.input_shapes = fixed_shapes(target.input_shapes)
    state.require_runtime(target.min_runtime)
    return state


@public(
    options=ConvertOptions,
    target=ModelOptions,
    passes=OptimizeOptions.pick("approximate", "fp16_safe", "image_input", "alpha"),
    quantization=QuantizeOptions,
    samples=CalibrationOptions,
    saving=SaveOptions,
    loading=LoadOptions.pick("allow_outside_paths"),
)
def convert(
    model: PathOrBytes | ModelProto | Model,
    output: PathLike,
    *,
    options: ConvertOptions,
    target: ModelOptions,
    passes: OptimizeOptions,
    quantization: QuantizeOptions,
    samples: CalibrationOptions,
    saving: SaveOptions,
    loading: LoadOptions,
    progress: Progress | None = None,
) -> SaveReport:
    """Convert a model, optimize it, quantize it if asked, and save it. By default it is one file, if it fits in one.

    `input_shapes` replaces the shapes that the inputs declare; -1 makes a dimension dynamic.

    Args:
        model: An ONNX or TFLite model, as a path or bytes; an `onnx.ModelProto`; or a Model, which takes only the
            later steps.
            The path of a Hugging Face checkpoint gives an LLM folder, by default at 4 bits in blocks of 64.
            So does the `str` "OWNER/NAME", which is downloaded from the hub unless it seems to be a path.
        output: Where to write the model, or the folder.
        progress: Called with a label, the work done and the total.

    Returns:
        A SaveReport, with the reports of the steps in its fields `optimize` and `quantize`.

    Raises:
        FormatError: The model is damaged.
        UnsupportedError: It cannot be converted faithfully. The message says why.
        FileError: A file cannot be read or downloaded, or may not be replaced.
        VerificationError: The result differs too much from the original.
    """
    needing = [name for name in ("approximate", "fp16_safe") if getattr(passes, name)]
    if needing and not options.optimize:
        raise OptionError(f"{_listed(needing)} cannot be used with {option('optimize', False)}")
    if isinstance(model, str | os.PathLike) and (is_checkpoint(model) or repository_of(model)):
        given = [*passes.given(), *samples.given(), *target.given(), *options.given()]
        if for_onnx := [name for name in given if name not in _FOR_CHECKPOINTS_TOO]:
            raise OptionError(f"{model} is the checkpoint of a language model, which does not take {_listed(for_onnx)}")
        with_checkpoint_defaults(quantization, NEWEST)  # refuses bad options before a download
        folders = folders_of(model, options.lora, output, progress)
        state, quantization = _from_checkpoint(folders.checkpoint, folders.adapter, quantization, target)
        state.document.source.notes = [*folders.notes, *state.document.source.notes]
        refuse_early(state, output, saving)
        label(state.document.net, options.biz_code, options.metadata)
        return quantize_and_save(state, output, quantization, samples, target, saving, progress)

    refuse_adapters(model, options.lora)
    refuse_unwritable(path_of(output, "the output"))
    state = state_of(model) if isinstance(model, Model) else _imported(model, options, target, loading)
    if isinstance(model, Model) and options.outputs:
        cut_state(state, CutOptions(outputs=options.outputs))
    refuse_early(state, output, saving)
    label(state.document.net, options.biz_code, options.metadata)
    may_make_up = passes.fp16_safe or (bool(quantization.given()) and not quantization.plain)
    shapes, samples = take_pixels(state, passes, samples, fixed_shapes(target.input_shapes), may_make_up=may_make_up)
    no_samples, report = CalibrationOptions(), None
    if options.optimize:
        steps = OptimizeOptions(approximate=passes.approximate, fp16_safe=passes.fp16_safe)
        measured_on = samples if passes.fp16_safe else no_samples
        report = optimize_state(state, steps, replace(target, input_shapes=shapes), measured_on, progress)
    if saving.verify and quantization.given().keys() == {"metric"}:  # it is for that alone
        state.metric, quantization = quantization.metric, QuantizeOptions()
    if passes.fp16_safe and (quantization.plain or not quantization.given().keys() - {"fp16", "fp32"}):
        samples = no_samples  # they were for that step alone
    if quantization.given() or samples.given():
        saved = quantize_and_save(state, output, quantization, samples, ModelOptions(), saving, progress)
    else:
        saved = save(state, output, saving, progress)
    return replace(saved, optimize=report)


def _listed(keywords: list[str]) -> str:
    return ", ".join(map(option, keywords))


def _from_embedding_model(folder: Path, adapter: Path | None, target: ModelOptions) -> ModelState:
    from graphopt.frontends.huggingface.embeddings.importer import import_embedding_model

    state = ModelState(import_embedding_model(folder, target.min_runtime, is_for_use=True, adapter=adapter))
    state.require_runtime(target.min_runtime)
    return state


def _from_checkpoint(
    folder: Path, adapter: Path | None, options: QuantizeOptions, target: ModelOptions
) -> tuple[ModelState, QuantizeOptions]:
    """Also returns the options, with the defaults for a language model filled in."""
    from graphopt.frontends.huggingface.importer import import_checkpoint

    if (folder / MODULES).exists():
        return _from_embedding_model(folder, adapter, target), options
    release = target.min_runtime or NEWEST
    options = with_checkpoint_defaults(options, release)
    may_tie = not options.fp32 and options.embedding_bits not in (32, "keep")
    table_bits = None if options.embedding_bits == 32 else options.embedding_bits
    state = ModelState(import_checkpoint(folder, release, may_tie, table_bits, is_for_use=True, adapter=adapter))
    state.require_runtime(target.min_runtime)
    return state, options
