"""Random chains of ops, whose tensors are held in ever other orders. To try more, pass a range of seeds."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.frontends.tflite.models import Graph, assert_converts, options

i32, f32 = np.int32, np.float32


class Grower:
    """Each step takes a tensor and its shape, and gives another and its shape, or None if it does not apply."""

    def __init__(self, seed):
        self.rng, self.g = np.random.default_rng(seed), Graph()
        shape = [self.number(1, 6) for _ in range(4)]
        self.made = [(self.g.input([-1, *shape[1:]] if seed % 3 == 0 else shape, name="x"), shape)]
        self.inputs = {"x": self.normal(shape)}

    def number(self, low, high):
        return int(self.rng.integers(low, high))

    def pick(self, *choices):
        return choices[self.number(0, len(choices))]

    def normal(self, shape):
        return np.asarray(self.rng.standard_normal(shape) * 0.7, f32)

    def convolve(self, x, shape):
        if len(shape) != 4:
            return None
        count, kernel = self.number(1, 7), self.pick(1, 3)
        inputs = [x, self.normal([count, kernel, kernel, shape[3]]) / kernel, self.normal([count])]
        return self.g.op("CONV_2D", inputs, options("Conv2D", strideW=1, strideH=1), shape=shape), [*shape[:3], count]

    def activate(self, x, shape):
        kind = self.pick("RELU", "RELU6", "TANH", "LOGISTIC", "HARD_SWISH", "ABS", "SOFTMAX", "PRELU")
        inputs = [x, self.normal(shape[-1:])] if kind == "PRELU" else [x]
        return self.g.op(kind, inputs, options("Softmax", beta=1.0) if kind == "SOFTMAX" else None), shape

    def combine(self, x, shape):
        fitting = [y for y, own in self.made if all(n in (1, m) for n, m in zip(own[::-1], shape[::-1], strict=False))]
        fitting = [y for y, own in self.made if y in fitting and len(own) <= len(shape)]
        table = self.normal([self.pick(1, size) for size in shape[self.number(0, len(shape) + 1) :]])
        operands = [x, self.pick(table, *fitting)][:: self.pick(1, -1)]
        return self.g.op(self.pick("ADD", "SUB", "MUL", "MAXIMUM"), operands), shape

    def transpose(self, x, shape):
        order = self.rng.permutation(len(shape)).tolist()
        return self.g.op("TRANSPOSE", [x, order]), [shape[axis] for axis in order]

    def reshape(self, x, shape):
        wanted = self.rng.permutation(shape).tolist()
        return self.g.op("RESHAPE", [x, wanted]), wanted

    def reduce(self, x, shape):
        axes, keep = sorted({self.number(0, len(shape)) for _ in range(2)}), self.pick(True, False) or len(shape) < 3
        result = [1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes]
        return self.g.op(self.pick("MEAN", "SUM", "REDUCE_MAX"), [x, axes], options("Reducer", keepDims=keep)), result

    def add_axis(self, x, shape):
        if len(shape) > 3:
            return None
        axis = self.number(0, len(shape) + 1)
        if self.pick(True, False):
            return self.g.op("EXPAND_DIMS", [x, i32(axis)]), [*shape[:axis], 1, *shape[axis:]]
        return self.g.op("PACK", [x, x], options("Pack", valuesCount=2, axis=axis)), [*shape[:axis], 2, *shape[axis:]]

    def join(self, x, shape):
        axis, other = self.number(-len(shape), len(shape)), self.pick(*(y for y, own in self.made if own == shape))
        result = list(shape)
        result[axis] *= 2
        return self.g.op("CONCATENATION", [x, other], options("Concatenation", axis=axis)), result

    def pad(self, x, shape):
        amounts = [[self.number(0, min(size, 2)) for _ in range(2)] for size in shape]
        kind, table = self.pick(("PAD", None), *(("MIRROR_PAD", options("MirrorPad", mode=mode)) for mode in (0, 1)))
        return self.g.op(kind, [x, amounts], table), [n + sum(pair) for n, pair in zip(shape, amounts, strict=True)]

    def cut(self, x, shape):
        starts, strides = [self.number(-size, size) for size in shape], [self.pick(1, 1, 2, -1) for _ in shape]
        dropped = self.number(0, len(shape) + 2) if len(shape) > 1 else 1
        strides = [1 if axis == dropped else stride for axis, stride in enumerate(strides)]
        result = [len(range(n)[starts[axis] :: strides[axis]]) for axis, n in enumerate(shape) if axis != dropped]
        table = options("StridedSlice", endMask=15, shrinkAxisMask=(1 << dropped) % (1 << len(shape)))
        return self.g.op("STRIDED_SLICE", [x, starts, [0] * len(shape), strides], table), result

    def gather(self, x, shape):
        axis = self.number(0, len(shape))
        indices = [self.number(0, shape[axis]) for _ in range(3)]
        return self.g.op("GATHER", [x, indices], options("Gather", axis=axis)), [*shape[:axis], 3, *shape[axis + 1 :]]

    def model(self):
        movers = self.transpose, self.reshape, self.add_axis, self.join, self.pad, self.cut, self.gather
        while len(self.made) < 14:
            step = self.pick(self.convolve, self.convolve, self.activate, self.combine, self.reduce, *movers)
            if result := step(*self.pick(*self.made[-2:])):
                self.made.append(result)
        return self.g.returns(*(x for x, _ in self.made[-3:]))


def check(seed, folder):
    grower = Grower(seed)
    assert_converts(grower.model(), folder, grower.inputs, tolerance=1e-3)


@pytest.mark.parametrize("seed", range(30))
def test_random_graph(seed, tmp_path):
    check(seed, tmp_path)


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(seed, Path(folder))
            except Exception as error:
                print(seed, repr(error)[:300])
