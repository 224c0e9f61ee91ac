"""`graphopt quantize`."""

from graphopt.api.quantize import quantize
from graphopt.cli.command import MODEL, OUTPUT, Command
from graphopt.cli.reports import show_saved

COMMAND = Command(
    quantize,
    show_saved,
    """Store the weights of MODEL in fewer bits, or in more.

    Any encoding can be turned into any other. Embedding tables are quantized too. With --int8, so are activations.""",
    [
        "model.mnn -o small.mnn --bits 8",
        "model.mnn -o small.mnn --bits 4 --block 64 --calibration samples/",
        "model.mnn -o small.mnn --max-error 0.02 --calibration photos/ --mean 127.5 --std 127.5",
    ],
    [MODEL, OUTPUT],
)
