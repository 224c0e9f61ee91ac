"""Double the size of an image with waifu2x on MNN, starting from nothing but a raw folder of weights.

    python examples/waifu2x.py model-kipper in.png out.png

Needs MNN and pillow. docs/reference/weights.md says where the weights are published, and walks through the steps.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import MNN
import numpy as np
from PIL import Image

import graphopt
from graphopt.mnn import tables as t

CHANNELS = [3, 32, 32, 64, 64, 128, 128, 3]
BORDER = len(CHANNELS) - 1  # each 3x3 convolution takes a pixel from every side


def empty_network() -> bytes:
    """Seven convolutions, each with a leaky ReLU. All weights are zero."""
    ops, names = [], []

    def add(name, kind, main):
        previous = [len(names) - 1] if names else None
        ops.append(t.Op(name=name, type=kind, main=main, inputIndexes=previous, outputIndexes=[len(names)]))
        names.append(name)

    def zeros(*shape):
        return graphopt.Payload.of(np.zeros(shape), "float32")

    add("image", t.OpType.Input, t.Input(dims=[1, 3, -1, -1], dformat=t.MNN_DATA_FORMAT.NC4HW4))
    for number, (inputs, outputs) in enumerate(pairwise(CHANNELS), 1):
        common = t.Convolution2DCommon(inputCount=inputs, outputCount=outputs, kernelX=3, kernelY=3)
        conv = t.Convolution2D(common=common, weight=zeros(outputs, inputs, 3, 3), bias=zeros(outputs))
        add(f"conv{number}", t.OpType.Convolution, conv)
        add(f"relu{number}", t.OpType.ReLU, t.Relu(slope=0.1))
    return graphopt.to_bytes(t.Net(oplists=ops, tensorName=names, outputName=names[-1:]))


def upscale(model: Path, image: np.ndarray) -> np.ndarray:
    doubled = (image.astype(np.float32) / 255).repeat(2, axis=0).repeat(2, axis=1)
    padded = np.pad(doubled, [(BORDER, BORDER), (BORDER, BORDER), (0, 0)], mode="edge")
    planes = np.ascontiguousarray(padded.transpose(2, 0, 1)[None])

    network = MNN.nn.load_module_from_file(str(model), ["image"], [f"relu{BORDER}"])
    image = MNN.expr.convert(MNN.expr.const(planes, list(planes.shape), MNN.expr.NCHW), MNN.expr.NC4HW4)
    result = MNN.expr.convert(network.forward([image])[0], MNN.expr.NCHW)
    return np.clip(result.read()[0].transpose(1, 2, 0) * 255, 0, 255).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description="Double the size of an image with waifu2x on MNN.")
    parser.add_argument("weights", type=Path, help="the folder of snoop_bin_N.bin files")
    parser.add_argument("image", type=Path)
    parser.add_argument("output", type=Path, help="the larger image; waifu2x.mnn is written beside it")
    arguments = parser.parse_args()

    model = arguments.output.with_name("waifu2x.mnn")
    report = graphopt.import_weights(empty_network(), arguments.weights, model)
    if report.not_filled or report.not_used:
        raise SystemExit(f"{arguments.weights} does not hold the seven layers of waifu2x")
    graphopt.externalize(model)
    image = np.asarray(Image.open(arguments.image).convert("RGB"))
    Image.fromarray(upscale(model, image)).save(arguments.output)


if __name__ == "__main__":
    main()
