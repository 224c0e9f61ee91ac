"""The result of `profile`. It lives apart so that naming it does not import NumPy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerProfile:
    """A figure is None where it does not apply, or was not measured."""

    name: str  # as `skip` takes it
    kind: str
    shape: list[int] | None  # of its output on the first sample; of an embedding table, its own
    bytes: int
    multiply_adds: int
    milliseconds: float | None
    low: float | None
    high: float | None
    float16_headroom: float | None  # how many times larger its values could be, those inside it too
    output_error: float | None  # by the metric, if it alone is quantized

    @property
    def overflows(self) -> bool:
        """In float16, on the samples."""
        return self.float16_headroom is not None and self.float16_headroom < 1


@dataclass(frozen=True)
class ProfileReport:
    model: str
    runtime: str  # that it was timed on
    samples: int  # 0 if it ran on noise
    input_shapes: dict[str, list[int]]
    quantization: str | None  # the options of `quantize` that the errors are for
    bytes: int
    multiply_adds: int
    milliseconds: float | None
    layers: list[LayerProfile]  # in the order in which they run
    notes: list[str]
    fp16_safe_helps: bool = False  # a layer is short of headroom, and `--fp16-safe` accepts the model on these samples
    metric: str = "l2"  # of the errors; or cosine, top1 or function
    measure: str | None = None  # in words, with where they were measured
