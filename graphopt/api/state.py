"""A model that is being worked on, with what later steps must know of earlier ones."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from graphopt.compat.releases import refuse_newer_variants
from graphopt.errors import OptionError, option
from graphopt.files.load import LoadOptions, load_document
from graphopt.graph.program import Program
from graphopt.mnn.document import Document
from graphopt.mnn.version import Release
from graphopt.options import PathOrBytes, Shapes
from graphopt.runtime.options import EXACT_ERROR, EXACT_KL, TARGET_MARGIN, Metric

if TYPE_CHECKING:
    from graphopt.api.options import CalibrationOptions
    from graphopt.runtime.preprocessing import Preprocessing
    from graphopt.runtime.samples import MadeUp, Samples


class ModelState:
    def __init__(self, document: Document) -> None:
        self.program = Program(document)
        self.min_runtime: Release | None = None  # once one has been asked for, every step keeps to it
        self.is_float16_safe = False  # it was made so, and `quantize` need not see to it again
        # For verification:
        self.input_shapes: Shapes = {}  # that it was made for
        self.calibration: Samples | None = None  # that it was quantized for
        self.made_up: MadeUp | None = None  # that it was measured on, for want of those
        self.built_in: Preprocessing | None = None  # what it now does to the pixels of one input
        self.expected_error = EXACT_ERROR
        self.expected_kl = EXACT_KL  # of a language model, on text
        self.is_pooled = False  # that error is of all samples together, as a search measures it
        self.metric: Metric | None = None  # that it was quantized by
        self.error_by_metric = 0.0  # to allow in that metric, if it was held to a budget
        self.old_names: Mapping[str, str] | None = None  # set once it is cut: the whole model's names for its tensors

    @property
    def document(self) -> Document:
        return self.program.document

    @property
    def is_cut(self) -> bool:
        return self.old_names is not None

    def copy(self) -> ModelState:
        twin = copy.copy(self)
        twin.program = self.program.copy()
        return twin

    def require_runtime(self, release: Release | None) -> None:
        if release is not None:
            self.min_runtime = self.program.min_runtime = release

    def refuse_newer_features(self) -> None:
        if self.min_runtime:
            refuse_newer_variants(self.document, self.min_runtime)

    def expect_error(self, error: float, is_pooled: bool = False) -> None:
        if error > self.expected_error:
            self.expected_error, self.is_pooled = error, is_pooled

    def expect_by_metric(self, metric: Metric | None, error: float | None) -> None:
        """`error` is the budget that it was held to, or else what was measured."""
        self.metric, self.error_by_metric = metric, (error or 0) * TARGET_MARGIN

    def is_external(self, asked: bool | None) -> bool:
        return any(self.document.external.values()) if asked is None else asked

    def take_samples(
        self, options: CalibrationOptions, input_shapes: Shapes, *, may_make_up: bool = False
    ) -> Samples | None:
        """The calibration samples, with the settings for images. They are kept, for verification to run on."""
        if options.calibration is None:
            if options.fit or (options.preprocessing and not may_make_up):
                raise OptionError(
                    f"{option('mean')}, {option('std')}, {option('bgr')} and {option('fit')} are for images; "
                    f"name some with {option('calibration')}"
                )
            return None
        from graphopt.runtime.samples import with_images

        shapes = {**self.input_shapes, **input_shapes}
        samples = with_images(options.calibration, options.preprocessing, options.fit, shapes)
        if not self.is_cut:
            self.calibration = samples
        return samples


class HasState:
    """The base of `Model`. The functions can take a Model without importing all that it can do."""

    def __init__(self, state: ModelState) -> None:
        self._state = state


ModelSource = PathOrBytes | HasState
"""Wherever a model is taken: a path, bytes or a Model."""


def document_of(model: ModelSource, options: LoadOptions | None = None) -> Document:
    """A Model's own, to be read and not changed."""
    if not isinstance(model, HasState):
        return load_document(model, options)
    if options and options.weights is not None:
        raise OptionError("a Model has its weights already; pass `weights` to `load`")
    return model._state.document


def state_of(model: ModelSource, options: LoadOptions | None = None) -> ModelState:
    """To be changed. A Model that is given stays as it is."""
    document = document_of(model, options)
    return model._state.copy() if isinstance(model, HasState) else ModelState(document)


def fixed_shapes(shapes: Shapes) -> dict[str, Sequence[int]]:
    """A shape with a dynamic dimension says nothing of the size to run at."""
    return {name: shape for name, shape in shapes.items() if -1 not in shape}
