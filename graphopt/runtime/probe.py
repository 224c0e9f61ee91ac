"""Ask the runtime about tensors that shape inference cannot reach."""

from collections.abc import Mapping, Sequence

from graphopt.errors import RunError, option
from graphopt.inference import Fact
from graphopt.inference.sizes import fresh
from graphopt.mnn.document import Document
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.runtime.input_arrays import seeded_sample
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import snapshot


def probe(document: Document, names: list[str], input_shapes: Mapping[str, Sequence[int]]) -> dict[str, Fact]:
    """The rank, type and layout of each."""
    try:
        with snapshot(document) as whole, Runtime() as runtime:
            runtime.load(whole.giving(names))
            results = runtime.run(seeded_sample(whole.inputs, input_shapes))
    except RunError as error:
        raise RunError(
            f"only running the model can tell what '{names[0]}' holds, and {error}; try {option('input_shapes')}"
        ) from error
    is_dynamic = any(port.is_open for port in whole.inputs)
    return {
        name: Fact(
            tuple(fresh() if is_dynamic else size for size in value.shape),
            value.dtype.name,
            Layout[results.layouts[name]],
        )
        for name, value in results.items()
    }
