"""`convert`, beside MNNConvert."""

import os
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from common import GRAPHOPT, MNNCONVERT, heading, measure, row, run_parts

from graphopt.runtime.process import Runtime

SMALL, LARGE = ("ppocr_det", "resnet50"), ("minilm", "distilgpt2")


def conversion(corpus, folder, runs, names=SMALL):
    heading("Model", "MNNConvert", "`convert`", "Faster by")
    for name in names:
        model = corpus / f"{name}.onnx"
        commands = {
            "peer": [*MNNCONVERT, "-f", "ONNX", "--modelFile", model, "--MNNModel", "out"],
            "convert": [*GRAPHOPT, "convert", model, "-o", "out"],
        }
        peer, ours = measure(commands, corpus, runs).values()
        row(f"{name}, {model.stat().st_size / 1e6:.0f} MB", peer, ours, f"{peer.seconds / ours.seconds:.2f}x")


def large_conversion(corpus, folder, runs):
    conversion(corpus, folder, runs, LARGE)


def dense_layers(path, gigabytes):
    """Layers of 256 MiB in external data, all different. Each must be transposed."""
    size = 8192
    weights = np.random.default_rng(0).standard_normal((size, size), np.float32)
    count = round(gigabytes * 1e9 / weights.nbytes)
    nodes = " ".join(f"t{n + 1} = MatMul(t{n}, w{n})" for n in range(count))
    graph = f"main (float[N,{size}] t0) => (float[N,{size}] t{count}) {{ {nodes} }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    with open(f"{path}.data", "wb") as file:
        for number in range(count):
            tensor = model.graph.initializer.add(name=f"w{number}", dims=weights.shape)
            tensor.data_type, tensor.data_location = tensor.FLOAT, tensor.EXTERNAL
            for key, value in {"location": f"{path.name}.data", "offset": file.tell()}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(weights + np.float32(number))
    path.write_bytes(model.SerializeToString())
    return path


def external_data(corpus, folder, runs, gigabytes=1):
    heading("External data, all of it to be transposed", "`cp`", "`convert`", "Times as long")
    model = dense_layers(folder / "dense.onnx", gigabytes)
    commands = {"cp": ["cp", f"{model}.data", "out"], "convert": [*GRAPHOPT, "convert", model, "-o", "out"]}
    copy, ours = measure(commands, corpus, runs).values()
    row(f"{gigabytes} GB", f"{copy.seconds:.2f} s", ours, f"{ours.seconds / copy.seconds:.1f}x")


def large_external_data(corpus, folder, runs):
    external_data(corpus, folder, runs, gigabytes=5)


def operator_cases(corpus, folder, runs):
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tests.frontends.onnx.operator_cases import FORMS, all_cases, judge

    os.environ["MALLOC_PERTURB_"] = "165"
    verdicts = "right", "right as spelled out", "refused", "wrong", "does not run"
    heading("ONNX's operator cases", *verdicts)
    with Runtime() as runtime:
        for form in FORMS:
            for optimize in (True, False):
                paths = (folder / f"{form}{optimize}{number}.mnn" for number in range(len(all_cases())))
                said = (
                    judge(runtime, case, form, path, optimize) for case, path in zip(all_cases(), paths, strict=True)
                )
                counts = Counter(verdict.partition(":")[0] for verdict in said if verdict)
                row(form if optimize else f"{form}, not optimized", *(counts[verdict] for verdict in verdicts))


if __name__ == "__main__":
    run_parts(__doc__, conversion, large_conversion, external_data, large_external_data, operator_cases)
