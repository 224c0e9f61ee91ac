"""`graphopt convert`."""

from graphopt.api.convert import convert
from graphopt.cli.command import MODEL, OUTPUT, Command
from graphopt.cli.reports import show_saved

COMMAND = Command(
    convert,
    show_saved,
    """Convert an ONNX model to MNN, optimize it, and quantize it if asked.

    What cannot be converted faithfully is refused. --input-shape replaces the shape that an input declares; -1 makes
    a dimension dynamic.

    If MODEL is a Hugging Face folder of Llama, Qwen2 or Qwen3, OUT becomes a folder for MNN's LLM engine, by default
    with --bits 4 --block 64 --fp16-scales.""",
    ["model.onnx -o model.mnn --verify", "model.onnx -o model.mnn --bits 8", "SmolLM2-135M-Instruct/ -o smollm2/"],
    [MODEL._replace(help="An .onnx file, or the folder of a Hugging Face checkpoint."), OUTPUT],
)
