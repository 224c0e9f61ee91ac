"""`graphopt quantize`."""

from graphopt.api.quantize import quantize
from graphopt.cli.command import MODEL, OUTPUT, Command
from graphopt.cli.reports import show_saved

COMMAND = Command(
    quantize,
    show_saved,
    """Store the weights of MODEL in fewer bits, or in more.

    Integer weights are calibrated, on made-up samples if you give none. The outputs are then measured, and the layers
    that cost most are widened until the error is within --max-error. With --int8, activations are quantized too.""",
    [
        "model.mnn -o small.mnn --bits 4",
        "model.mnn -o small.mnn --max-size 25MB",
        "model.mnn -o small.mnn --bits 4 --max-error 0.02 --calibration photos/ --mean 127.5 --std 127.5",
    ],
    [MODEL, OUTPUT],
)
