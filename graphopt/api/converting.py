"""Turn an ONNX model into an MNN one, and a checkpoint into an LLM folder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from graphopt.api.history import fixed_shapes
from graphopt.api.model import Model, Shapes, listed
from graphopt.api.options import QuantizeOptions, SaveOptions
from graphopt.api.reports import SaveReport
from graphopt.api.rewriting import quantize_and_save
from graphopt.api.storing import load
from graphopt.compat.releases import DEFAULT_FLOOR, HALF_SCALES, NEWEST, Release
from graphopt.errors import OptionError, naming, path_of
from graphopt.external.reader import PathLike, Source
from graphopt.llm.folder import is_checkpoint
from graphopt.mnn.metadata import label
from graphopt.runtime.options import Verify
from graphopt.runtime.preprocessing import Numbers, Preprocessing
from graphopt.storage.atomic_write import refuse_unwritable
from graphopt.storage.stream import Progress

if TYPE_CHECKING:
    from onnx import ModelProto


def from_onnx(
    model: Source | ModelProto,
    *,
    input_shapes: Shapes | None = None,
    outputs: Sequence[str] = (),
    min_runtime: str | None = None,
    allow_outside_paths: bool = False,
) -> Model:
    """Lower an ONNX model to plain MNN ops, or raise UnsupportedError with every node that cannot be.

    The result is not optimised, and its weights stay in the ONNX files until it is saved.
    `input_shapes` replaces the shapes that inputs declare; -1 leaves a dimension open.
    With `outputs`, only what those tensors need is converted.
    """
    from graphopt.frontends.onnx.importer import import_onnx
    from graphopt.frontends.onnx.model import OnnxModel, name_of

    floor = DEFAULT_FLOOR if min_runtime is None else Release.parse(min_runtime)
    with naming(name_of(model)):
        source = OnnxModel(model, allow_outside_paths=allow_outside_paths)
        if outputs:
            source.keep_only(listed(outputs))
        document = import_onnx(source, input_shapes or {}, floor)
    return Model(document, min_runtime, input_shapes)


def convert(
    model: Source | ModelProto | Model,
    output: PathLike,
    *,
    input_shapes: Shapes | None = None,
    outputs: Sequence[str] = (),
    optimize: bool = True,
    approximate: bool = False,
    biz_code: str | None = None,
    metadata: Mapping[str, str] | None = None,
    image_input: str | None = None,
    mean: Numbers = None,
    std: Numbers = None,
    bgr: bool = False,
    alpha: bool = False,
    fit: str | None = None,
    fp16_safe: bool = False,
    bits: int | None = None,
    min_runtime: str | None = None,
    allow_outside_paths: bool = False,
    external: bool | None = None,
    min_elements: int | None = None,
    align: int = 1,
    verify: bool | Verify = False,
    force: bool = False,
    progress: Progress | None = None,
    **quantization: Unpack[QuantizeOptions],
) -> SaveReport:
    """Convert, optimise, quantise if asked, and save. By default the result is one file, if it fits in one.

    A Model, such as one from `from_onnx`, needs no converting, and only takes the other steps.
    A Hugging Face folder becomes an LLM folder, by default at 4 bits in blocks of 64.
    """
    if strangers := quantization.keys() - QuantizeOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(strangers)!r}")
    if (approximate or fp16_safe) and not optimize:
        flag = "--approximate" if approximate else "--fp16-safe"
        raise OptionError(f"{flag} is a setting of the optimiser, which --no-optimize leaves out")
    given: dict[str, Any] = dict(quantization)
    given = {name: value for name, value in given.items() if value is not None and value is not False}
    saving = SaveOptions(
        external=external, min_elements=min_elements, align=align, verify=verify, force=force, progress=progress
    )
    if isinstance(model, str | os.PathLike) and is_checkpoint(model):
        for_onnx = input_shapes, outputs, approximate, image_input, mean, std, bgr, alpha, fit, fp16_safe
        if any(for_onnx):
            raise OptionError(f"{model} is a checkpoint, which takes no options for shapes, pictures or the optimiser")
        result = _from_checkpoint(Path(model), bits, given, min_runtime)
        result._refuse_unwritable(output, external, force)
        label(result.net, biz_code, metadata or {})
        return quantize_and_save(result, output, given, dict(saving))
    refuse_unwritable(path_of(output, "the output"))
    if isinstance(model, Model):
        result = load(model)
        if outputs:
            result.cut(outputs=outputs)
    else:
        result = from_onnx(
            model,
            input_shapes=input_shapes,
            outputs=outputs,
            min_runtime=min_runtime,
            allow_outside_paths=allow_outside_paths,
        )
    result._refuse_unwritable(output, external, force)
    label(result.net, biz_code, metadata or {})
    if isinstance(calibration := given.pop("calibration", None), Iterator):
        calibration = list(calibration)
    # Preprocessing that is built in leaves the calibration pictures as they are.
    is_for_pictures = image_input is None and calibration is not None
    built_in = Preprocessing() if is_for_pictures else Preprocessing.of(mean, std, bgr)
    shapes = result._take_pixels(image_input, built_in, alpha, fixed_shapes(input_shapes))
    samples: dict[str, Any] = {"calibration": calibration, "fit": fit}
    samples |= {"mean": mean, "std": std, "bgr": bgr} if is_for_pictures else {}
    report = None
    if optimize:
        mending = {"fp16_safe": True, "progress": progress, **samples} if fp16_safe else {}
        report = result.optimize(input_shapes=shapes, approximate=approximate, min_runtime=min_runtime, **mending)
    has_integers = bits is not None or bool(given.keys() - {"fp16", "fp32"})
    if has_integers or not fp16_safe:
        given |= {name: value for name, value in samples.items() if value is not None and value is not False}
    if bits is None and not given:
        return replace(result.save(output, **saving), optimize=report)
    return replace(quantize_and_save(result, output, {"bits": bits, **given}, dict(saving)), optimize=report)


def _from_checkpoint(folder: Path, bits: int | None, options: dict[str, Any], min_runtime: str | None) -> Model:
    """Fills in the `options` for quantising it."""
    from graphopt.frontends.huggingface.importer import import_checkpoint

    floor = NEWEST if min_runtime is None else Release.parse(min_runtime)
    options["bits"] = bits
    if not options.keys() & {"fp16", "fp32"}:
        defaults = {"block": 64, "fp16_scales": floor >= HALF_SCALES.first}
        options |= defaults | options | {"bits": 4 if bits is None else bits}
    may_tie = "fp32" not in options and options.get("embedding_bits") not in (32, "keep")
    table_bits = None if options.get("embedding_bits") == 32 else options.get("embedding_bits")
    return Model(import_checkpoint(folder, floor, may_tie, table_bits, is_for_use=True), min_runtime)
