"""The options that commands share. Each is defined once, so it means the same everywhere."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import click

from graphopt.runtime.options import Verify
from graphopt.runtime.preprocessing import FITS
from graphopt.runtime.target import BACKENDS, PRECISIONS

Command = Callable[..., Any]

# Kept as typed. Whether a file exists is the library's to say: it may first have to finish an interrupted write.
PATH = click.Path(readable=False)


def together(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda result, decorate: decorate(result), reversed(decorators), command)


def _shapes(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, list[int]]:
    shapes = {}
    for value in values:
        name, _, dims = value.rpartition("=")
        try:
            shapes[name] = [int(dim) for dim in dims.strip("[]() ").lower().replace("x", ",").split(",") if dim.strip()]
        except ValueError:
            name = ""
        if not name:
            raise click.BadParameter(f"{value!r} is not like NAME=1,3,224,224")
    return shapes


def _file_name(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    return text if os.path.isdir(context.params.get("model") or "") else file_name(text)  # a folder gives a folder


def file_name(text: str | None) -> str | None:
    if text and text.endswith(("/", os.sep)):  # a Path would drop the slash, and name a file
        raise click.BadParameter(f"{text} is a folder; name a file in it")
    return text


class WithLists(click.Command):
    """Lets each option that names tensors take several names in a row."""

    @property
    def _lists(self) -> set[str]:
        lists = (option for option in self.params if getattr(option, "metavar", None) == "TENSOR...")
        return {flag for option in lists for flag in option.opts}

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spelt_out: list[str] = []
        flag = None
        for argument in args:
            if argument.startswith("-"):
                flag = argument if argument in self._lists else None
            elif flag and spelt_out[-1] != flag:
                spelt_out.append(flag)
            spelt_out.append(argument)
        return super().parse_args(ctx, spelt_out)


approximate = click.option(
    "--approximate", is_flag=True, help="Take GELU's tanh form, and fold into float16 weights, rounding them again."
)
image_input = together(
    click.option(
        "--image-input", metavar="NAME", help="Have it take uint8 [N,H,W,C], and build in --mean, --std and --bgr."
    ),
    click.option("--alpha", is_flag=True, help="Those pixels are RGBA, not RGB."),
)
model = click.argument("model", type=PATH, is_eager=True)
output = click.option(
    "-o", "--output", callback=_file_name, metavar="OUT", help="Where to write. Without it, MODEL is replaced."
)
min_runtime = click.option(
    "--min-runtime", metavar="VERSION", help="The oldest MNN release that must run the model, from 3.0.0."
)
html = click.option("--html", type=PATH, metavar="FILE", help="Also write a page to look at, as one file.")
fp16_safe = click.option(
    "--fp16-safe", is_flag=True, help="Keep values within float16's range, as measured on --calibration."
)
calibration = click.option(
    "--calibration", type=PATH, metavar="PATH", help="Samples as for --inputs; for an LLM, text or `self`."
)
force = click.option(
    "--force", is_flag=True, help="Replace a file that is read-only, is of another kind, or that another model needs."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
outside_paths = click.option(
    "--allow-outside-paths", is_flag=True, help="Follow a path in the model that leaves the model's folder."
)
trust = together(
    click.option("--ignore-fingerprint", is_flag=True, help="Accept a weight file that was changed on purpose."),
    outside_paths,
)
loading = together(
    click.option("--weights", type=PATH, metavar="FILE", help="The weight file to read, if not MODEL.weight."), trust
)
layout = together(
    click.option(
        "--min-elements",
        type=int,
        metavar="N",
        help="Keep every record of at most N elements inline. By default, 1024 for constants, Scale and LayerNorm.",
    ),
    click.option("--align", type=int, default=1, metavar="N", help="Start each record at a multiple of N bytes."),
)
required_output = click.option(
    "-o", "--output", callback=_file_name, required=True, metavar="OUT", help="Where to write."
)
storage = together(
    click.option(
        "--external/--inline",
        default=None,
        help="Put the weights in OUT.weight, or in OUT itself. By default they are stored as MODEL's are.",
    ),
    layout,
)


def _running(samples_flag: str) -> Callable[[Command], Command]:
    return together(
        click.option(
            samples_flag,
            "inputs",
            type=PATH,
            metavar="PATH",
            help="An .npz keyed by input name, a picture, or a folder of either.",
        ),
        click.option(
            "--input-shape",
            "input_shapes",
            multiple=True,
            callback=_shapes,
            metavar="NAME=1,3,224,224",
            help="The shape of an input. Repeat it for each.",
        ),
        click.option("--low-memory", is_flag=True, help="Run in MNN's low-memory mode."),
        click.option(
            "--python",
            metavar="PATH",
            help="Run the model under test with this program, which acts as `python` and has NumPy and MNN.",
        ),
        click.option(
            "--precision",
            type=click.Choice(list(PRECISIONS), case_sensitive=False),
            help="Run it in float32 (high, the default), float16 (low), or the back end's default (normal).",
        ),
        click.option("--backend", type=click.Choice(list(BACKENDS), case_sensitive=False), help="Run it on this."),
        click.option(
            "--timeout",
            type=float,
            metavar="SECONDS",
            help="The time for one load or one run. By default a minute if the model has a loop, or else an hour.",
        ),
        click.option("--mean", metavar="R,G,B", help="Subtract this from pixels of 0 to 255. One number serves all."),
        click.option("--std", metavar="R,G,B", help="Then divide by this."),
        click.option("--bgr", is_flag=True, help="The model wants blue first; --mean and --std are in its order."),
        click.option(
            "--fit",
            type=click.Choice(FITS, case_sensitive=False),
            help="How a picture gets to the model's size.  [default: stretch]",
        ),
    )


def _comparison(samples_flag: str) -> Callable[[Command], Command]:
    explanation = "The relative L2 error to accept. By default 0.001, or more after a lossy rewrite."
    return together(_running(samples_flag), click.option("--tolerance", type=float, metavar="T", help=explanation))


running, comparison = _running("--inputs"), _comparison("--inputs")


def take_comparison(arguments: dict[str, Any]) -> dict[str, Any]:
    """Remove the `comparison` options from a command's arguments, and return those that were given."""
    taken = {name: arguments.pop(name) for name in (field.name for field in dataclasses.fields(Verify))}
    return {name: value for name, value in taken.items() if value or isinstance(value, float | str)}


def _share_picture_settings(arguments: dict[str, Any], settings: dict[str, Any]) -> None:
    """They serve --image-input, --calibration and --inputs, whichever have a use for them."""
    given: dict[str, Any] = {name: settings[name] for name in ("mean", "std", "bgr", "fit") if name in settings}
    calibration, inputs = arguments.get("calibration"), settings.get("inputs")
    if not given:
        return
    from graphopt.runtime.samples import are_pictures

    own = dict(given) if calibration and (inputs is None or are_pictures(calibration)) else {}
    if arguments.get("image_input"):
        own |= {name: value for name, value in given.items() if name != "fit"}
    arguments |= own
    for name in () if are_pictures(inputs) else own:
        del settings[name]


def _verifying(samples_flag: str = "--inputs", *, own_shapes: bool = False) -> Callable[[Command], Command]:
    """Add --verify and its settings. The command gets them as one argument, `verify`, and `input_shapes` if it asks."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_settings(verify: bool, **arguments: Any) -> Any:
            settings = take_comparison(arguments)
            if own_shapes:
                arguments["input_shapes"] = settings.pop("input_shapes", {})
            _share_picture_settings(arguments, settings)
            if settings and not verify:
                flag = (
                    samples_flag if "inputs" in settings else "--" + min(settings).replace("_", "-").removesuffix("s")
                )
                raise click.UsageError(f"{flag} is one of the settings of --verify")
            return command(verify=verify and Verify(**settings), **arguments)

        flag = click.option(
            "--verify", is_flag=True, help="Run the result on MNN, and write it only if it matches MODEL."
        )
        return together(flag, _comparison(samples_flag))(with_settings)

    return decorate


verifying = _verifying()
verifying_with_own_shapes = _verifying(own_shapes=True)
verifying_a_part = _verifying("--samples", own_shapes=True)  # `cut` has another use for --inputs
