"""Run a model, and get its outputs."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Self

from graphopt.api.shared_child import SharedChild
from graphopt.api.signature import public
from graphopt.api.state import HasState, ModelSource, document_of
from graphopt.errors import OptionError, RunError, naming
from graphopt.files.load import LoadOptions
from graphopt.files.tflite_file import is_tflite
from graphopt.mnn.model_file import is_onnx
from graphopt.runtime.capability import examine
from graphopt.runtime.options import ImageOptions, TargetOptions
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import Runnable, as_stored, snapshot
from graphopt.runtime.samples import SampleSet, with_images
from graphopt.storage.source import SourceFile

if TYPE_CHECKING:
    from graphopt.runtime.process import Arrays
    from graphopt.runtime.samples import Samples


def runnable_of(model: ModelSource, loading: LoadOptions) -> AbstractContextManager[Runnable]:
    """Any model that the public functions take, on disk for the time being."""
    if isinstance(model, HasState):
        return snapshot(document_of(model, loading))
    if is_tflite(model):
        from graphopt.frontends.tflite.model import TfliteModel
        from graphopt.frontends.tflite.reference import source_of

        return as_stored(source_of(TfliteModel(model)))
    if not is_onnx(model):
        return as_stored(document_of(model, loading).source)
    from graphopt.frontends.onnx.model import OnnxModel, name_of

    with naming(name_of(model)):
        return as_stored(OnnxModel(model, allow_outside_paths=loading.allow_outside_paths).as_source())


class Runner:
    """A model that is loaded once, in a child process, and can be run many times. Close it, or use `with`.

    Threads may share a Runner, and their runs take turns. To run side by side, make one for each thread.

    Attributes:
        inputs: The names of the model's inputs.
        outputs: The names of its outputs.
    """

    @public(target=TargetOptions, images=ImageOptions, loading=LoadOptions)
    def __init__(
        self, model: ModelSource, *, target: TargetOptions, images: ImageOptions, loading: LoadOptions
    ) -> None:
        """Load a model.

        Args:
            model: A path, bytes or a Model. An ONNX model runs on onnxruntime, and a TFLite one on LiteRT.

        Returns:
            The Runner.

        Raises:
            OptionError: An option for MNN is given with an ONNX or TFLite model.
            RunError: The runtime is missing, cannot load the model, or would ignore the precision or the back end.
        """
        self._images = images
        with ExitStack() as stack:
            self._model = stack.enter_context(runnable_of(model, loading)).on(target.target)
            self._model.refuse_mnn_settings(target.target)
            self._model_file, *self._weight_files = files = [SourceFile(path) for path in self._model.files]
            for file in files:
                file.release()
            self._runtime = stack.enter_context(Runtime())
            if not target.target.is_here:
                examine(self._runtime, target.target)
            self._runtime.load(self._model)
            self._is_loaded = True
            self._child = SharedChild(stack.pop_all(), f"the Runner of {self._model.name}")
        self.inputs = [port.name for port in self._model.inputs]
        self.outputs = list(self._model.outputs)

    def run(self, inputs: Samples) -> Arrays:
        """Run the model on one sample.

        Args:
            inputs: Arrays by input name; for a model of one input, its array; or the path of one sample.

        Returns:
            The outputs by name, as NumPy arrays. One that MNN holds as NC4HW4 comes in NCHW order.

        Raises:
            OptionError: The inputs do not fit the model.
            RunError: The runtime failed or crashed, after which the Runner can still be used. Or the weight file has
                changed.
        """
        given = with_images(inputs, self._images.preprocessing, self._images.fit, {}, must_vary=False)
        samples = SampleSet(given, self._model.inputs)
        if len(samples) != 1:
            raise OptionError(f"`inputs` holds {len(samples):,} samples; run one at a time")
        (sample,) = samples
        with self._child.turn():
            self._refuse_changed(self._weight_files)  # MNN reads them during a run, not as it loads
            if not self._is_loaded:
                self._refuse_changed([self._model_file])
                self._runtime.load(self._model)
            self._is_loaded = False  # a failure may end the child process, and the model with it
            outputs = dict(self._runtime.run(sample))
            self._is_loaded = True
        return outputs

    def _refuse_changed(self, files: list[SourceFile]) -> None:
        for file in files:
            if not file.is_at(file.path):
                raise RunError(f"{file.path} has changed since {self._model.name} was loaded; make a new Runner")

    def close(self) -> None:
        """Wait for a run in another thread, end the child process, and remove any temporary files."""
        self._child.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@public(target=TargetOptions, images=ImageOptions, loading=LoadOptions)
def run(
    model: ModelSource, inputs: Samples, *, target: TargetOptions, images: ImageOptions, loading: LoadOptions
) -> Arrays:
    """Run a model once. To run it often, use a `Runner`, which loads it only once.

    Args:
        model: A path, bytes or a Model. An ONNX model runs on onnxruntime, and a TFLite one on LiteRT.
        inputs: Arrays by input name; for a model of one input, its array; or the path of one sample.

    Returns:
        The outputs by name, as NumPy arrays. One that MNN holds as NC4HW4 comes in NCHW order.

    Raises:
        OptionError: The inputs do not fit the model.
        RunError: The runtime is missing or failed, or would ignore the precision or the back end.
    """
    with Runner(model, **target.given(), **images.given(), **loading.given()) as runner:
        return runner.run(inputs)
