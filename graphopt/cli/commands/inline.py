"""`graphopt inline`."""

from graphopt.api.externalize import inline
from graphopt.cli.command import MODEL, OUTPUT_OR_IN_PLACE, Command
from graphopt.cli.reports import show_saved

COMMAND = Command(
    inline,
    show_saved,
    "Bring the external weights of MODEL back into it.",
    ["model.mnn", "model.mnn -o whole.mnn", "model.mnn --weights downloads/model.bin -o whole.mnn"],
    [MODEL, OUTPUT_OR_IN_PLACE],
)
