"""Fuse and simplify a model's graph."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from graphopt.api.options import CalibrationOptions, ModelOptions, SaveOptions
from graphopt.api.reports import SaveReport
from graphopt.api.save import refuse_early, save
from graphopt.api.signature import public
from graphopt.api.state import ModelSource, ModelState, fixed_shapes, state_of
from graphopt.errors import GraphoptError, OptionError, option
from graphopt.files.load import LoadOptions
from graphopt.mnn.metadata import metadata_of, normalization_keys, remove_metadata
from graphopt.options import FLAG, NAMES, PATHS, TEXT, Kind, Options, PathLike, Shapes, declare, option_group, several
from graphopt.runtime.options import FLOAT16_ERROR
from graphopt.runtime.preprocessing import Preprocessing
from graphopt.storage.stream import Progress

if TYPE_CHECKING:
    from graphopt.passes.reports import OptimizeReport
    from graphopt.passes.rules import GraphPass
    from graphopt.runtime.samples import Samples
    from graphopt.runtime.synthetic import SyntheticSamples


def _pass(value: Any) -> Any:
    from graphopt.passes.rules import GraphPass

    if not isinstance(value, GraphPass):
        raise TypeError
    return value


_PASS_NAMES = NAMES._replace(from_text=lambda text: text.replace(",", " ").split(), metavar="PASS")


@option_group("Optimization")
class OptimizeOptions(Options):
    only: tuple[str, ...] = declare(_PASS_NAMES, "Run only these passes.", default=())
    skip: tuple[str, ...] = declare(_PASS_NAMES, "Leave these passes out.", default=())
    plugins: tuple[PathLike, ...] = declare(
        PATHS, "Also run the passes that this Python file defines.", default=(), flag="--plugin", metavar="FILE.py"
    )
    extra_passes: tuple[GraphPass, ...] = declare(
        Kind("a list of passes made by `graphopt.rule`", several(_pass), None), "Also run these passes.", default=()
    )
    static: bool = declare(FLAG, "Take every size that the inputs declare as final.", default=False)
    approximate: bool = declare(
        FLAG, "Allow GELU's tanh form, and folds that round float16 weights again.", default=False
    )
    fp16_safe: bool = declare(
        FLAG, "Keep values within float16's range, on the calibration samples or else on made-up ones.", default=False
    )
    image_input: str | None = declare(
        TEXT, "Make this input take uint8 pixels as [N,H,W,C], with the mean, std and bgr built in.", metavar="NAME"
    )
    alpha: bool = declare(FLAG, "Those pixels are RGBA, not RGB.", default=False)


def list_passes() -> dict[str, str]:
    """The built-in passes.

    Returns:
        What each pass does, by its name, in the order in which they run.
    """
    from graphopt.passes.optimize import PASSES

    return {step.name: step.summary for step in PASSES}


@public(
    passes=OptimizeOptions, target=ModelOptions, samples=CalibrationOptions, saving=SaveOptions, loading=LoadOptions
)
def optimize(
    model: ModelSource,
    output: PathLike,
    *,
    passes: OptimizeOptions,
    target: ModelOptions,
    samples: CalibrationOptions,
    saving: SaveOptions,
    loading: LoadOptions,
    progress: Progress | None = None,
) -> SaveReport:
    """Fuse and simplify a model's graph, and save it. Inputs stay resizable, unless their shapes are given.

    Args:
        model: A path, bytes or a Model.
        output: Where to write the result.
        progress: Called with a label, the work done and the total.

    Returns:
        A SaveReport, with an OptimizeReport in its field `optimize`.

    Raises:
        UnsupportedError: The result cannot run on `min_runtime`, or cannot be made safe in float16.
        RunError: `fp16_safe` needs to run the model, and cannot.
        PassError: A pass failed.
        FileError: A file cannot be read, or may not be replaced.
        VerificationError: The result differs from the input.
    """
    state = state_of(model, loading)
    refuse_early(state, output, saving)
    report = optimize_state(state, passes, target, samples, progress)
    return replace(save(state, output, saving, progress), optimize=report)


def optimize_state(
    state: ModelState,
    options: OptimizeOptions,
    target: ModelOptions,
    samples: CalibrationOptions,
    progress: Progress | None,
) -> OptimizeReport:
    from graphopt.passes import optimize as optimizer
    from graphopt.passes.rules import plugin_passes

    extra = [*options.extra_passes, *(step for path in options.plugins for step in plugin_passes(path))]
    passes = optimizer.choose_passes(list(options.only), list(options.skip), extra)
    state.require_runtime(target.min_runtime)
    if samples.calibration is not None and not options.fp16_safe:
        raise OptionError(f"optimizing uses {option('calibration')} only for {option('fp16_safe')}; add that option")
    shapes, samples = take_pixels(state, options, samples, target.input_shapes, may_make_up=options.fp16_safe)
    calibration = state.take_samples(samples, shapes, may_make_up=options.fp16_safe)
    report = optimizer.optimize(state.program, passes, shapes, options.static, options.approximate)
    state.input_shapes = {**state.input_shapes, **shapes}
    state.expect_error(FLOAT16_ERROR if report.lossy else 0)
    if options.fp16_safe:
        from graphopt.quantization.float16.overflow import made_up_for, make_safe

        measured_on: Samples | SyntheticSamples | None = calibration
        if measured_on is None:
            measured_on = made_up_for(state.program, samples.preprocessing, fixed_shapes(state.input_shapes))
        state.program, report = make_safe(state.program, measured_on, report, progress)
    state.is_float16_safe = options.fp16_safe
    state.refuse_newer_features()
    return report


def take_pixels(
    state: ModelState, options: OptimizeOptions, samples: CalibrationOptions, shapes: Shapes, *, may_make_up: bool
) -> tuple[Shapes, CalibrationOptions]:
    """Build the preprocessing into the image input, if one is named.

    Returns the shapes as they are for the new inputs, and the options that are left for the calibration images.
    """
    preprocessing: Preprocessing = samples.preprocessing
    if (name := options.image_input) is None:
        if options.alpha or (preprocessing and samples.calibration is None and not may_make_up):
            raise OptionError(
                f"{option('mean')}, {option('std')}, {option('bgr')} and {option('alpha')} need "
                f"{option('image_input')}, or images as samples"
            )
        return shapes, samples
    from graphopt.passes import image_input

    said, keys = dict[str, str](), normalization_keys(name)
    with suppress(GraphoptError):  # which is for `check` to report
        said = metadata_of(state.document.net)
    if not preprocessing.is_scale_given and all(key in said for key in keys):
        preprocessing = Preprocessing.of(said[keys[0]], said[keys[1]], preprocessing.bgr)
    known = {**state.input_shapes, **shapes}
    shape = image_input.take_pixels(state.program, name, preprocessing, options.alpha, known.get(name))
    if said.keys() & keys:  # or an app would apply them again
        remove_metadata(state.document.net, keys)
    state.built_in, state.calibration, state.made_up = preprocessing, None, None
    state.input_shapes = known | ({name: shape} if shape else {})
    shapes = {**shapes, name: shape} if shape and name in shapes else shapes
    return shapes, replace(samples, mean=None, std=None, bgr=False)
