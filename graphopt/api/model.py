"""The Model: a loaded .mnn file, and all that can be done to it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphopt.api.cut import CutOptions, cut_state
from graphopt.api.optimize import OptimizeOptions, optimize_state
from graphopt.api.options import CalibrationOptions, ModelOptions, SaveOptions
from graphopt.api.quantize import quantize_state
from graphopt.api.reports import SaveReport
from graphopt.api.save import save
from graphopt.api.signature import public
from graphopt.api.state import HasState, ModelSource, state_of
from graphopt.files.load import LoadOptions
from graphopt.mnn.tables import Net
from graphopt.options import PathLike
from graphopt.quantization.options import QuantizeOptions
from graphopt.storage.stream import Progress

if TYPE_CHECKING:
    from graphopt.analysis.inspect import InspectReport
    from graphopt.graph.networkx_graph import Graph
    from graphopt.passes.reports import CutReport, OptimizeReport
    from graphopt.quantization.reports import QuantizeReport
    from graphopt.weights.model_weights import ModelWeights


class Model(HasState):
    """A model whose graph is in memory and whose weights are still in their files. Get one from `graphopt.load`."""

    def __copy__(self) -> Model:
        return Model(self._state.copy())

    @property
    def net(self) -> Net:
        """The root table. Each weight is a Payload in its own field, whether it is stored inline or not."""
        self._state.program.tables_may_change()
        return self._state.document.net

    @property
    def graph(self) -> Graph:
        """The main op graph, a networkx MultiDiGraph whose nodes are the `Op` tables."""
        return self._state.program.networkx_graphs[0]

    @property
    def subgraphs(self) -> dict[str, Graph]:
        """The op graphs that If and While ops call, by name."""
        return {graph.name: graph for graph in self._state.program.networkx_graphs[1:]}

    @property
    def weights(self) -> ModelWeights:
        """The model's tensors by name, decoded on demand. Assigning to one keeps its encoding."""
        from graphopt.weights.model_weights import ModelWeights

        return ModelWeights(self._state.program)

    def inspect(self) -> InspectReport:
        """Describe the model as it is now.

        Returns:
            An InspectReport.
        """
        from graphopt.analysis.inspect import inspect_document

        return inspect_document(self._state.document)

    @public(passes=OptimizeOptions, target=ModelOptions, samples=CalibrationOptions)
    def optimize(
        self,
        *,
        passes: OptimizeOptions,
        target: ModelOptions,
        samples: CalibrationOptions,
        progress: Progress | None = None,
    ) -> OptimizeReport:
        """Fuse and simplify the graph, in place. Inputs stay resizable, unless their shapes are given.

        Args:
            progress: Called with a label, the work done and the total.

        Returns:
            An OptimizeReport.

        Raises:
            UnsupportedError: The result cannot run on `min_runtime`, or cannot be made safe in float16.
            PassError: A pass failed.
        """
        return optimize_state(self._state, passes, target, samples, progress)

    @public(part=CutOptions)
    def cut(self, *, part: CutOptions) -> CutReport:
        """Keep only the ops that compute some tensors from others, in place.

        If only a run can tell what a new input holds, the model is run, on inputs of `input_shapes`.

        Args:

        Returns:
            A CutReport.

        Raises:
            OptionError: A tensor is not in the model, or the outputs need more than the inputs.
        """
        return cut_state(self._state, part)

    @public(
        "bits",
        options=QuantizeOptions.without("save_recipe"),
        samples=CalibrationOptions,
        target=ModelOptions,
        saving=SaveOptions.pick("external"),
    )
    def quantize(
        self,
        *,
        options: QuantizeOptions,
        samples: CalibrationOptions,
        target: ModelOptions,
        saving: SaveOptions,
        progress: Progress | None = None,
    ) -> QuantizeReport:
        """Encode the weights anew, in place. `max_size` counts the bytes of a save with the same `external`.

        Args:
            progress: Called with a label, the work done and the total.

        Returns:
            A QuantizeReport.

        Raises:
            OptionError: The options do not go together, or the samples do not fit the model.
            UnsupportedError: A target for the error, the size or the MNN release cannot be met.
        """
        return quantize_state(self._state, options, samples, target, saving.external, progress)

    @public(saving=SaveOptions)
    def save(self, path: PathLike, *, saving: SaveOptions, progress: Progress | None = None) -> SaveReport:
        """Write the model, and its external weights to `path` + ".weight": all of it, or nothing.

        Args:
            path: Where to write. For the model of an LLM folder, this may be a folder.
            progress: Called with a label, the work done and the total.

        Returns:
            A SaveReport.

        Raises:
            FileError: A file may not be replaced, or has changed since the model was loaded.
            LimitError: The model file would be 2 GiB or more.
            VerificationError: The result differs too much from the file that was loaded.
        """
        return save(self._state, path, saving, progress)


@public(loading=LoadOptions)
def load(model: ModelSource, *, loading: LoadOptions) -> Model:
    """Read a model's graph. Its weights are read only when they are needed, so leave its files as they are.

    Args:
        model: The path of a .mnn file or an LLM folder, the bytes of a .mnn file, or a Model to copy.

    Returns:
        A Model.

    Raises:
        FileError: The file cannot be read.
        FormatError: It is damaged, or is not an MNN model.
        WeightFileError: Its weight file is missing or has the wrong size.
    """
    return Model(state_of(model, loading))
