"""`optimize` and `cut`."""

import runpy
from pathlib import Path
from typing import Any

import click

from graphopt.api.storing import load
from graphopt.cli import options
from graphopt.cli.display import say, say_table
from graphopt.cli.summaries import save_and_report
from graphopt.errors import OptionError
from graphopt.passes.reports import CutReport, OptimizeReport
from graphopt.passes.rules import GraphPass


def _names(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",") if name.strip()]


def _list_passes(context: click.Context, option: click.Parameter, wanted: bool) -> None:
    if wanted:
        from graphopt.api.rewriting import list_passes

        say_table(list(list_passes().items()), "<<", indent="")
        context.exit()


def _plugin_passes(path: Path) -> list[GraphPass]:
    try:
        passes = [value for value in runpy.run_path(str(path)).values() if isinstance(value, GraphPass)]
    except Exception as error:
        raise OptionError(f"cannot load the plugin {path}: {error!r}") from error
    if not passes:
        raise OptionError(f"the plugin {path} defines no pass; decorate a function with @graphopt.rule")
    return passes


@click.command()
@options.model
@options.required_output
@click.option("--only", multiple=True, callback=_names, metavar="PASS", help="Run only these passes.")
@click.option("--skip", multiple=True, callback=_names, metavar="PASS", help="Leave these passes out.")
@click.option(
    "--plugin", "plugins", multiple=True, type=options.PATH, metavar="FILE.py", help="Run the passes of this file too."
)
@click.option(
    "--list-passes",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_list_passes,
    help="List the passes and exit.",
)
@click.option("--static", is_flag=True, help="Take every size that the inputs declare as final.")
@click.option("--approximate", is_flag=True, help="Fold into float16 weights too, which rounds them a second time.")
@options.min_runtime
@options.storage
@options.loading
@options.verifying_with_own_shapes
@options.as_json
def optimize(
    model: Path,
    only: list[str],
    skip: list[str],
    plugins: list[Path],
    static: bool,
    approximate: bool,
    min_runtime: str | None,
    input_shapes: dict[str, list[int]],
    **rest: Any,
) -> None:
    """Fuse and simplify MODEL's graph.

    Inputs stay resizable, unless --static or --input-shape fixes their sizes.
    """
    extra = [step for path in plugins for step in _plugin_passes(path)]
    loaded = load(model, **options.take_loading(rest))
    report = loaded.optimize(
        only=only,
        skip=skip,
        input_shapes=input_shapes,
        static=static,
        extra_passes=extra,
        approximate=approximate,
        min_runtime=min_runtime,
    )
    save_and_report(loaded, "optimize", report, say_optimized, **rest)


def say_optimized(report: OptimizeReport) -> None:
    before, after = report.op_counts_before, report.op_counts_after
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    rows = [(name, f"{before.get(name, 0):,}", f"{after.get(name, 0):,}") for name in changed]
    say_table([("op", "before", "after"), *rows, ("all", f"{report.ops_before:,}", f"{report.ops_after:,}")], "<>>")
    say()
    say_table(
        [("pass", "changes"), *((name, f"{count:,}") for name, count in report.changes.items())]
        if report.changes
        else [("No pass found anything to change.", "")],
        "<>",
    )
    say()
    for note in report.notes:
        say(f"Note: {note}.")


class _WithLists(click.Command):
    """Lets --inputs and --outputs take several names in a row."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spelt_out: list[str] = []
        flag = None
        for argument in args:
            if argument.startswith("-"):
                flag = argument if argument in ("--inputs", "--outputs") else None
            elif flag and spelt_out[-1] != flag:
                spelt_out.append(flag)
            spelt_out.append(argument)
        return super().parse_args(ctx, spelt_out)


def _renames(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    if malformed := [value for value in values if "=" not in value]:
        raise click.BadParameter(f"{malformed[0]!r} is not like OLD=NEW")
    return {old: new for old, _, new in (value.rpartition("=") for value in values)}


@click.command(cls=_WithLists)
@options.model
@options.required_output
@click.option(
    "--inputs", "starts", multiple=True, metavar="TENSOR...", help="Start from these. By default, from MODEL's inputs."
)
@click.option(
    "--outputs", "ends", multiple=True, metavar="TENSOR...", help="End at these. By default, at MODEL's outputs."
)
@click.option("--rename", multiple=True, callback=_renames, metavar="OLD=NEW", help="Give a tensor another name.")
@options.storage
@options.loading
@options.verifying_a_part
@options.as_json
def cut(
    model: Path,
    starts: list[str],
    ends: list[str],
    rename: dict[str, str],
    input_shapes: dict[str, list[int]],
    **rest: Any,
) -> None:
    """Extract the part of MODEL between named tensors.

    To expose an inner tensor as well as the usual outputs, name them all.
    """
    loaded = load(model, **options.take_loading(rest))
    report = loaded.cut(inputs=starts, outputs=ends, rename=rename, input_shapes=input_shapes)
    save_and_report(loaded, "cut", report, _say_cut, **rest)


def _say_cut(report: CutReport) -> None:
    ends = f"from {', '.join(report.inputs) or 'no input'} to {', '.join(report.outputs)}"
    say(f"Kept {report.ops_after:,} of {report.ops_before:,} ops, {ends}.")
    for note in report.notes:
        say(f"Note: {note}.")
