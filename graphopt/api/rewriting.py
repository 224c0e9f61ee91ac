"""Load a model, rewrite it and save it. A Model that is given stays as it is."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from graphopt.api.model import Model, ModelSource, Shapes
from graphopt.api.options import FileOptions, PictureOptions, QuantizeOptions, SaveOptions, take
from graphopt.api.reports import SaveReport
from graphopt.api.storing import load
from graphopt.errors import OptionError
from graphopt.external.reader import PathLike
from graphopt.runtime.preprocessing import Numbers
from graphopt.storage.atomic_write import atomic_write
from graphopt.storage.overwrite import OverwritePolicy, head_of
from graphopt.storage.payload import Memory

if TYPE_CHECKING:
    from graphopt.passes.rules import GraphPass
    from graphopt.runtime.samples import Samples

_MAX_RECIPE_BYTES = 16 << 20
_SAVED_RECIPE_LINE = re.compile(
    r'|\[\[rule]]|layers = \[|    ".*",|]|(version|bits|block|symmetric|fp16_scales|int8|skip) = \w+'
)


def list_passes() -> dict[str, str]:
    """What each built-in pass does, by name, in the order in which they run."""
    from graphopt.passes.optimize import PASSES

    return {step.name: step.summary for step in PASSES}


def optimize(
    model: ModelSource,
    output: PathLike,
    *,
    only: Iterable[str] = (),
    skip: Iterable[str] = (),
    input_shapes: Shapes | None = None,
    static: bool = False,
    plugins: PathLike | Iterable[PathLike] = (),
    extra_passes: Iterable[GraphPass] = (),
    approximate: bool = False,
    min_runtime: str | None = None,
    image_input: str | None = None,
    mean: Numbers = None,
    std: Numbers = None,
    bgr: bool = False,
    alpha: bool = False,
    fp16_safe: bool = False,
    calibration: Samples | None = None,
    fit: str | None = None,
    **options: Unpack[FileOptions],
) -> SaveReport:
    """`Model.optimize`, then `Model.save`. `plugins` are Python files that are run for the passes that they define."""
    from graphopt.passes.rules import plugin_passes

    paths = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
    passes = [*extra_passes, *(step for path in paths for step in plugin_passes(path))]
    loaded, saving = _opened(model, output, options)
    report = loaded.optimize(
        only=only,
        skip=skip,
        input_shapes=input_shapes,
        static=static,
        extra_passes=passes,
        approximate=approximate,
        min_runtime=min_runtime,
        image_input=image_input,
        mean=mean,
        std=std,
        bgr=bgr,
        alpha=alpha,
        fp16_safe=fp16_safe,
        calibration=calibration,
        fit=fit,
        progress=saving.get("progress"),
    )
    return replace(loaded.save(output, **saving), optimize=report)


def cut(
    model: ModelSource,
    output: PathLike,
    *,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    input_shapes: Shapes | None = None,
    **options: Unpack[FileOptions],
) -> SaveReport:
    """`Model.cut`, then `Model.save`."""
    loaded, saving = _opened(model, output, options)
    report = loaded.cut(inputs=inputs, outputs=outputs, rename=rename, input_shapes=input_shapes)
    return replace(loaded.save(output, **saving), cut=report)


class _QuantizeFileOptions(QuantizeOptions, PictureOptions, FileOptions, total=False):
    pass


def quantize(
    model: ModelSource,
    output: PathLike,
    bits: int | None = None,
    *,
    min_runtime: str | None = None,
    input_shapes: Shapes | None = None,
    **options: Unpack[_QuantizeFileOptions],
) -> SaveReport:
    """`Model.quantize`, then `Model.save`. `save_recipe` names a file that is written along with the model."""
    quantization = take(options, QuantizeOptions) | take(options, PictureOptions) | {"input_shapes": input_shapes}
    loaded, saving = _opened(model, output, options)
    return quantize_and_save(loaded, output, {"bits": bits, "min_runtime": min_runtime, **quantization}, saving)


def quantize_and_save(
    model: Model, output: PathLike, quantization: dict[str, Any], saving: dict[str, Any]
) -> SaveReport:
    floats = [bits for bits in (16, 32) if quantization.pop(f"fp{bits}", False)]
    if len(floats) + (quantization["bits"] is not None) > 1:
        raise OptionError("give only one of --bits, --fp16 and --fp32")
    quantization["bits"] = floats[0] if floats else quantization["bits"]
    if quantization.get("max_size") is not None and (
        saving.get("align", 1) != 1 or saving.get("min_elements") is not None
    ):
        raise OptionError("--max-size cannot allow for --align or --min-elements")
    recipe = quantization.pop("save_recipe", None)
    if recipe is not None and Path(recipe).suffix.lower() != ".toml":
        raise OptionError("--save-recipe takes a file name that ends in .toml")
    if recipe is not None and os.path.realpath(recipe).lower() == os.path.realpath(output).lower():
        raise OptionError("--save-recipe names the same file as the output")
    with ExitStack() as stack:
        if recipe:  # its place is taken before minutes of work
            policy = OverwritePolicy(force=saving.get("force", False))
            write = stack.enter_context(atomic_write(Path(recipe), policy))
            policy.check(Path(recipe), _recipe_objection)
        report = model.quantize(external=saving.get("external"), progress=saving.get("progress"), **quantization)
        if recipe:
            write.write(Path(recipe).name, [Memory(report.recipe.encode())], _recipe_objection)
        saved = model._save(output, write.follow if recipe else None, **saving)
    return replace(saved, quantize=report)


def _recipe_objection(path: Path) -> str | None:
    """One that the user wrote, or added comments to, could not be made again."""
    lines = head_of(path, _MAX_RECIPE_BYTES).decode("utf-8-sig", "replace").splitlines()
    is_saved = lines and lines[0].startswith("version = ") and all(map(_SAVED_RECIPE_LINE.fullmatch, lines))
    return None if is_saved else "it is not a recipe that graphopt saved"


def _opened(model: ModelSource, output: PathLike, options: Any) -> tuple[Model, dict[str, Any]]:
    """The model, and the options for saving it."""
    saving = take(options, SaveOptions)
    loaded = load(model, **options)
    loaded._refuse_unwritable(output, saving.get("external"), saving.get("force", False))
    return loaded, saving
