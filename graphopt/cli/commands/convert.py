"""`graphopt convert`."""

from graphopt.api.convert import convert
from graphopt.cli.command import MODEL, OUTPUT, Command
from graphopt.cli.reports import show_saved

COMMAND = Command(
    convert,
    show_saved,
    """Convert an ONNX or TFLite model to MNN, optimize it, and quantize it if asked.

    What cannot be converted faithfully is refused. --input-shape replaces the shape that an input declares; -1 makes
    a dimension dynamic.

    If MODEL is a Hugging Face checkpoint, OUT becomes a folder for MNN's LLM engine, by default with --bits 4
    --block 64 --fp16-scales, calibrated on built-in text. OWNER/NAME is downloaded from the hub, unless it is a
    path here or looks like one.""",
    ["model.onnx -o model.mnn --verify", "model.tflite -o model.mnn --bits 8", "Qwen/Qwen3-0.6B -o qwen3/"],
    [MODEL._replace(help="An .onnx or .tflite file, or a Hugging Face checkpoint: a folder, or OWNER/NAME."), OUTPUT],
)
