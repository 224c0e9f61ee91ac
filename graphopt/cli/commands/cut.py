"""`graphopt cut`."""

from graphopt.api.cut import cut
from graphopt.cli.command import MODEL, OUTPUT, Command
from graphopt.cli.reports import show_saved

COMMAND = Command(
    cut,
    show_saved,
    """Extract the part of MODEL that lies between named tensors.

    To get an inner tensor as well as the usual outputs, name them all.""",
    ["model.mnn -o backbone.mnn --outputs features", "model.mnn -o head.mnn --inputs features --rename features=x"],
    [MODEL, OUTPUT],
    flag_names={"Verify.inputs": "--samples"},  # --inputs names tensors here
)
