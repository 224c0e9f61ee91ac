"""`graphopt optimize`."""

from graphopt.api.optimize import list_passes, optimize
from graphopt.cli.command import MODEL, OUTPUT, Argument, Command
from graphopt.cli.display import say_table
from graphopt.cli.reports import show_saved

COMMAND = Command(
    optimize,
    show_saved,
    """Fuse and simplify the graph of MODEL.

    Inputs stay resizable, unless --static or --input-shape fixes their sizes.""",
    [
        "model.mnn -o fast.mnn --verify",
        "model.mnn -o fast.mnn --input-shape image=1,3,224,224",
        "model.mnn -o safe.mnn --fp16-safe",
    ],
    [MODEL, OUTPUT, Argument("list_passes", None, "List the passes, and do nothing else.", ["--list-passes"])],
    shortcuts={"--list-passes": lambda: say_table(list(list_passes().items()), "<<", indent="")},
)
