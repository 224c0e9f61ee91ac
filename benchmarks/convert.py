"""`convert`, beside MNNConvert."""

import os
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from common import GRAPHOPT, MNNCONVERT, arguments, heading, measure, of_each_shape, race, row, scratch

import graphopt
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.samples import SampleSet

OP_LIMITS = {"minilm": 350, "distilgpt2": 400, "ppocr_det": 210, "resnet50": 80}


def conversion(corpus, folder, runs):
    heading("Model", "MNNConvert", "`convert`", "Faster by")
    for name in OP_LIMITS:
        model = corpus / f"{name}.onnx"
        commands = {
            "peer": [*MNNCONVERT, "-f", "ONNX", "--modelFile", model, "--MNNModel", "out"],
            "convert": [*GRAPHOPT, "convert", model, "-o", "out"],
        }
        peer, ours = measure(commands, corpus, runs).values()
        row(f"{name}, {model.stat().st_size / 1e6:.0f} MB", peer, ours, f"{peer.seconds / ours.seconds:.1f}x")


def inference(corpus, folder, runs):
    heading("Model", "MNNConvert's ops", "Ours", "At most", "MNNConvert's model", "Faster by")
    for name, limit in OP_LIMITS.items():
        paths = [corpus / f"{name}.mnn", folder / f"{name}.mnn"]
        graphopt.convert(corpus / f"{name}.onnx", paths[1])
        samples = of_each_shape(SampleSet(corpus / f"{name}.eval", Runnable.of(paths[0]).inputs))
        milliseconds, ratio = race(*paths, samples, 2 * runs)
        row(name, *(graphopt.inspect(path).ops for path in paths), limit, f"{milliseconds:.1f} ms", f"{ratio:.2f}x")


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


def external_data(corpus, folder, runs):
    heading("External data", "`convert`")
    for gigabytes in (1, 5):
        model = dense_layers(folder / "dense.onnx", gigabytes)
        row(f"{gigabytes} GB", *measure({"convert": [*GRAPHOPT, "convert", model, "-o", "out"]}, corpus, runs).values())


def operator_cases(corpus, folder, runs):
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tests.onnx_import.operator_cases import FORMS, all_cases, judge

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
                row(form if optimize else f"{form}, not optimised", *(counts[verdict] for verdict in verdicts))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (conversion, inference, external_data, operator_cases)}
    options = arguments(__doc__, list(parts))
    for name in options.only:
        with scratch(options.corpus) as temporary:
            parts[name](options.corpus, Path(temporary), options.runs)
