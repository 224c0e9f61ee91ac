"""`graphopt externalize`."""

from typing import Any

from graphopt.api.externalize import externalize, externalize_together
from graphopt.api.reports import SaveReport, SetReport
from graphopt.cli.command import MODEL, OUTPUT_OR_IN_PLACE, Argument, Call, Command, UsageError
from graphopt.cli.display import say, say_table
from graphopt.cli.reports import say_comparison, say_notes, show_saved
from graphopt.text import count, size, some


def _run(
    model: str, others: tuple[str, ...] = (), shared: str | None = None, **keywords: Any
) -> SaveReport | SetReport:
    if shared is None:
        if others:
            raise UsageError(
                f"to write to {others[0]}, put -o before it. To give several models one weight file, add --shared"
            )
        return externalize(model, **keywords)
    if "output" not in keywords or "weights" in keywords:
        raise UsageError("--shared needs a folder as -o, and does not take --weights")
    return externalize_together([model, *others], shared=shared, **keywords)


def _show(report: SaveReport | SetReport, call: Call) -> None:
    if isinstance(report, SaveReport):
        show_saved(report, call)
        return
    rows = [("", "before", "after", "oldest MNN")]
    for model in report.models:
        before = size(model.before.model_bytes + model.before.weight_bytes)
        rows.append((str(model.after.model), before, size(model.after.model_bytes), model.min_runtime))
    say(f"Wrote {count(len(report.models), 'model')} and their weight file.")
    say_table([*rows, (report.weights, "", size(report.weight_bytes), "")], "<>>>")
    if report.shared_bytes:
        say(f"Equal weights are stored only once, which saves {size(report.shared_bytes)}.")
    if removed := [name for model in report.models for name in model.removed_files]:
        say(f"Removed {some(removed, 5)}.")
    for model in report.models:
        if model.verification and call.verbose:
            say(f"{model.after.model}:")
            say_comparison(model.verification, verbose=True)
        elif model.verification:
            say(f"Verified {model.after.model}.")
    say_notes((note for model in report.models for note in model.notes), call.verbose)
    say("Next: MNN does not find that file by itself. Before your app makes each session or Module, call one of")
    say(f"  interpreter->{report.call};")
    say(f"  runtimeManager->{report.call};")


COMMAND = Command(
    externalize,
    _show,
    """Move the weights of MODEL into the file OUT.weight, where MNN finds them.

    A model that is already external gets a new, compact weight file. With --shared, several models get one weight file
    that holds equal weights once. The app must then name that file to MNN.""",
    ["model.mnn", "model.mnn -o app/model.mnn --verify", "encoder.mnn decoder.mnn -o app --shared all.weight"],
    [
        MODEL,
        Argument("others", "MORE", "More models, for --shared.", is_required=False, takes_several=True),
        OUTPUT_OR_IN_PLACE,
        Argument(
            "shared", "NAME.weight", "Give all the models this weight file. OUT is a folder.", ["--shared"], False
        ),
    ],
    run=_run,
)
