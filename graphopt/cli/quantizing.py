"""`quantize`, and its options, which `convert` shares."""

import functools
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from graphopt.api.storing import load
from graphopt.cli import options
from graphopt.cli.display import count, progress_bar, say, say_table, size
from graphopt.cli.summaries import save_and_report
from graphopt.errors import FileError
from graphopt.model import Model
from graphopt.passes.reports import QuantizeReport
from graphopt.storage.payload import Memory
from graphopt.storage.publish import publishing

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_MAX_LAYERS_SHOWN = 60


def _bytes(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d[\d_]*(?:\.\d+)?(?:e\d\d?)?) ?(|[kmg]i?)b?", text.strip().lower())
    if match is None:
        raise click.BadParameter(f"{text!r} is not a size such as 25000000, 25MB or 24MiB")
    return int(float(match[1].replace("_", "")) * _UNITS[match[2]])


def _widths(context: click.Context, option: click.Parameter, text: str | None) -> list[int] | None:
    if text is not None and not re.fullmatch(r"[, ]*[0-9]{1,3}([, ]+[0-9]{1,3})*[, ]*", text):
        raise click.BadParameter(f"{text!r} is not a list of widths such as 4,8")
    return None if text is None else [int(width) for width in text.replace(",", " ").split()]


_OPTIONS = options.together(
    click.option("--bits", type=click.IntRange(2, 8), help="Store weights as integers of this width."),
    click.option("--fp16", is_flag=True, help="Store weights as float16. This changes storage only, not arithmetic."),
    click.option("--fp32", is_flag=True, help="Store weights as float32."),
    click.option("--block", type=int, metavar="N", help="Give every N input channels their own scale."),
    click.option("--symmetric", is_flag=True, help="Store a scale and no offset."),
    click.option("--fp16-scales", is_flag=True, help="Store scales as float16. Needs MNN 3.6."),
    click.option(
        "--embedding-bits",
        type=click.Choice(["4", "8", "16", "32", "keep"]),
        help="The width of embedding tables.  [default: 8]",
    ),
    click.option("--skip", multiple=True, metavar="GLOB", help="Leave these layers as they are."),
    click.option("--recipe", type=options.PATH, metavar="FILE.toml", help="Rules for particular layers."),
    click.option("--calibration", type=options.PATH, metavar="PATH", help="Samples to round for, as for --inputs."),
    click.option("--max-error", type=float, metavar="E", help="Find the smallest model within this relative L2 error."),
    click.option("--max-size", callback=_bytes, metavar="BYTES", help="Find the most accurate model of this size."),
    click.option("--widths", callback=_widths, metavar="4,8", help="The widths that those two may choose from."),
    click.option(
        "--save-recipe", type=options.PATH, metavar="FILE.toml", help="Write each layer's setting as a recipe."
    ),
)
_NAMES = (
    "bits",
    "block",
    "symmetric",
    "fp16_scales",
    "embedding_bits",
    "skip",
    "recipe",
    "calibration",
    "max_error",
    "max_size",
    "widths",
    "save_recipe",
)


def quantization(command: options.Command) -> options.Command:
    """Add the options. The command gets those that were given as one argument, `quantization`."""

    @functools.wraps(command)
    def gathered(fp16: bool, fp32: bool, **arguments: Any) -> Any:
        taken = {name: arguments.pop(name) for name in _NAMES}
        given = {
            name: value for name, value in taken.items() if value is not None and value is not False and value != ()
        }
        if fp16 + fp32 + ("bits" in given) > 1:
            raise click.UsageError("give only one of --bits, --fp16 and --fp32")
        if fp16 or fp32:
            given["bits"] = 16 if fp16 else 32
        if given.get("embedding_bits", "keep") != "keep":
            given["embedding_bits"] = int(given["embedding_bits"])
        if "max_size" in given and (arguments["align"] != 1 or arguments["min_elements"] is not None):
            raise click.UsageError("--max-size cannot allow for --align or --min-elements")
        if (recipe := given.get("save_recipe")) and not recipe.parent.is_dir():
            raise click.UsageError(f"the folder of {recipe} does not exist")
        if recipe and recipe.suffix.lower() != ".toml":
            raise click.UsageError("--save-recipe takes a file name that ends in .toml")
        if not arguments["output"].parent.is_dir():  # better now than after minutes of calibration
            raise FileError(
                f"cannot write {arguments['output']}: the folder {arguments['output'].parent} does not exist"
            )
        return command(quantization=given, **arguments)

    return _OPTIONS(gathered)


def quantize_and_save(model: Model, quantization: dict[str, Any], saving: dict[str, Any]) -> None:
    """Finish a command. With no `quantization`, it only saves."""
    recipe_path, verify, report = quantization.pop("save_recipe", None), saving["verify"], None
    if verify and verify.inputs is None and not verify.input_shapes and "calibration" in quantization:
        saving["verify"] = replace(verify, inputs=quantization["calibration"])  # noise is not what it was rounded for
    if quantization or recipe_path:
        with progress_bar() as progress:
            report = model.quantize(external=saving["external"], progress=progress, **quantization)
    save_and_report(model, "quantize", report, say_quantized, **saving)
    if recipe_path and report:  # only now, so that a failed run replaces nothing
        with publishing(recipe_path) as publication:
            publication.write(recipe_path.name, [Memory(report.recipe.encode())])
            publication.commit(main_first=True)


@click.command()
@options.model
@options.required_output
@quantization
@options.min_runtime
@options.storage
@options.loading
@options.verifying
@options.as_json
def quantize(model: Path, quantization: dict[str, Any], **rest: Any) -> None:
    """Store MODEL's weights in fewer bits, or in more.

    Any encoding can be turned into any other. Embedding tables are quantised too.
    """
    if not quantization:
        raise click.UsageError("give one of --bits, --fp16, --fp32, --max-error, --max-size or --recipe")
    quantization["min_runtime"] = rest.pop("min_runtime")
    quantize_and_save(load(model, **options.take_loading(rest)), quantization, rest)


def say_quantized(report: QuantizeReport) -> None:
    worst = sorted(report.layers, key=lambda layer: -layer.error)[:_MAX_LAYERS_SHOWN]
    rows = [
        (
            layer.encoding_after,
            str(layer.block or "-"),
            size(layer.bytes_after),
            f"{layer.error:.2%}",
            layer.name + (f" ({layer.note})" if layer.note else ""),
        )
        for layer in report.layers
        if layer in worst
    ]
    if rows:
        say_table([("encoding", "block", "size", "error", "layer"), *rows], "<>>><")
    if len(rows) < len(report.layers):
        say(f"  ... and {count(len(report.layers) - len(rows), 'layer')} with less error; --json lists them all.")
    by_reason = defaultdict(list)
    for other in report.left_alone:
        by_reason[other.reason].append(other)
    for reason, layers in by_reason.items():
        more = f" and {len(layers) - 1:,} more" if len(layers) > 1 else ""
        say(f"Left alone, {size(sum(layer.bytes for layer in layers))} in '{layers[0].name}'{more}: {reason}.")
    say()
    before, after = report.bytes_before, report.bytes_after
    totals = [(name, size(before.get(name, 0)), size(after.get(name, 0))) for name in before | after]
    say_table([("weights", "before", "after"), *totals], "<>>")
    if report.output_error is not None:
        say(f"The output error is {report.output_error:.3g} on {count(report.held_out_samples, 'held-out sample')}.")
    for note in report.notes:
        say(f"Note: {note}.")
    say()
