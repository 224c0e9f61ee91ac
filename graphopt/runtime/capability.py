"""Find out what a target really does with its settings. MNN ignores those that it cannot meet."""

from typing import NamedTuple

import numpy as np

from graphopt.errors import RunError, option
from graphopt.mnn import tables as t
from graphopt.mnn.document import Document
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import snapshot
from graphopt.runtime.target import Target


class Capability(NamedTuple):
    description: str
    is_float16: bool


def examine(runtime: Runtime, target: Target) -> Capability:
    """Raises RunError if the target would ignore its precision or its back end."""
    found = runtime.describe(target)
    who = f"MNN {found['version']} on {found['machine']}"
    if not found["has_backend"]:
        raise RunError(f"{who} cannot use the back end {target.backend}, and would run on the CPU instead")
    is_float16 = (target.precision, target.backend) != ("high", "cpu") and _rounds_to_float16(runtime, target)
    if target.precision == "low" and not is_float16:
        raise RunError(
            f"{who} ignores {option('precision', 'low')} on the back end {target.backend}, "
            "and would compute in float32; "
            f"give {option('python')} a runtime that has float16, such as that of an ARMv8.2 core"
        )
    settings = [target.backend, "float16" if is_float16 else "float32", *["low memory"] * target.low_memory]
    return Capability(f"{who} ({', '.join(settings)})", is_float16)


def _rounds_to_float16(runtime: Runtime, target: Target) -> bool:
    ops = [
        t.Op(type=t.OpType.Input, main=t.Input(dims=[1, 8, 2, 2], dformat=t.MNN_DATA_FORMAT.NCHW), outputIndexes=[0]),
        t.Op(type=t.OpType.BinaryOp, main=t.BinaryOp(), inputIndexes=[0, 0], outputIndexes=[1]),
    ]
    x = np.full((1, 8, 2, 2), 1 + 2**-13, np.float32)  # float16 has no number between 1 and 1 + 2**-10
    with snapshot(Document(t.Net(oplists=ops, tensorName=["x", "y"]))) as doubling:
        runtime.load(doubling.on(target))
        return bool((runtime.run({"x": x})["y"] == 2).all())
