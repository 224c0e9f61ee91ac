"""`weights export` and `weights import`, beside `cp`."""

from common import GRAPHOPT, heading, measure, row, run_parts

import graphopt

MODEL = "distilgpt2"


def compare(title, commands, corpus, runs):
    heading(title, "`cp`", "graphopt", "Times `cp`")
    results = measure({"cp": ["cp", corpus / f"{MODEL}.mnn", "out"], **commands}, corpus, runs)
    cp = results.pop("cp")
    for name, ours in results.items():
        row(name, f"{cp.seconds:.2f} s", ours, f"{ours.seconds / cp.seconds:.2f}")


def exporting(corpus, folder, runs):
    model, external = corpus / f"{MODEL}.mnn", folder / "external.mnn"
    graphopt.externalize(model, external)
    export = [*GRAPHOPT, "weights", "export"]
    commands = {
        "to safetensors (target: 3 times `cp`, 256 MiB)": [*export, model, "-o", "out.safetensors"],
        "the same from an external model, checking its fingerprint": [*export, external, "-o", "out.safetensors"],
        "the same from ONNX": [*export, corpus / f"{MODEL}.onnx", "-o", "out.safetensors"],
        "to safetensors as float16": [*export, model, "-o", "out.safetensors", "--dtype", "float16"],
        "to npz": [*export, model, "-o", "out.npz"],
        "to a raw folder": [*export, model, "-o", "out"],
    }
    compare(f"Export of {MODEL}, {model.stat().st_size / 1e6:.0f} MB", commands, corpus, runs)


def importing(corpus, folder, runs):
    model, source = corpus / f"{MODEL}.mnn", folder / "rounded.safetensors"
    # Rounded, so that the values differ from the model's and have to be stored.
    graphopt.export_weights(model, source, layers=["*.weight", "*.bias"], dtype="bfloat16")
    command = [*GRAPHOPT, "weights", "import", model, source, "-o", "out.mnn"]
    compare(f"Import into {MODEL}", {"every weight and bias, from bfloat16": command}, corpus, runs)


if __name__ == "__main__":
    run_parts(__doc__, exporting, importing)
