"""The result of `verify`. It lives apart so that naming it does not import NumPy."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class OutputComparison:
    """A figure is None where it means nothing, or is infinite."""

    name: str
    ok: bool
    relative_l2: float | None  # over all samples together
    worst_relative_l2: float | None  # of one sample; the tolerance usually applies to this
    max_error: float | None
    cosine: float | None
    top1_agreement: float | None
    kl_divergence: float | None
    problem: str | None
    error: float | None = None  # by the metric, as the tolerance applies to it
    measured_at: str | None = None  # the tensor before the output's tail that the figures are of


@dataclass(frozen=True)
class VerifyReport:
    ok: bool
    tolerance: float
    samples: int
    input_shapes: dict[str, list[int]]  # of the first sample
    outputs: list[OutputComparison]
    first_difference: str | None  # the first tensor, in the reference's order, that is outside the tolerance
    runtime: str | None = None  # what the second model ran on, unless that was this machine's CPU in float32
    pooled: bool = False  # the tolerance applies to all samples together, as that of a search does
    notes: list[str] = field(default_factory=list)
    perplexity: list[float | None] | None = None  # of two language models on text: the reference's, then the other's
    first_layer: str | None = None  # the layer behind `first_difference`, by the name that `skip` takes
    worst_sample: str | None = None  # the name of the one with the largest error
    made_up_inputs: str | None = None  # what values they held, if no samples were given
    metric: str = "l2"  # or cosine, top1 or function
    measure: str = "relative L2"  # in words, with where it was measured

    @property
    def culprit(self) -> str | None:
        """Where the models start to differ, in words."""
        layer = f", from the layer '{self.first_layer}'" if self.first_layer else ""
        return self.first_difference and f"the tensor '{self.first_difference}'{layer}"

    @property
    def judged_by(self) -> str:
        """What the tolerance applies to, in words."""
        if self.perplexity:
            return "KL divergence"
        if self.metric == "function":
            return f"error by {self.measure}" + " over all samples" * self.pooled
        return self.measure.replace("L2", "L2 error") + " over all samples" * self.pooled

    def judged_error(self, output: OutputComparison) -> float | None:
        """The figure of an output that the tolerance applies to."""
        if self.perplexity:
            return output.kl_divergence
        if self.metric != "l2":
            return output.error
        return output.relative_l2 if self.pooled else output.worst_relative_l2
