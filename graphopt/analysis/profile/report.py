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
    samples: int  # 0 if they were made up
    input_shapes: dict[str, list[int]]
    quantization: str | None  # the options of `quantize` that the errors are for
    bytes: int
    multiply_adds: int
    milliseconds: float  # of a whole call
    layers: list[LayerProfile]  # in the order in which they run
    notes: list[str]
    fp16_safe_helps: bool = False  # a layer is short of headroom, and `--fp16-safe` accepts the model on these samples
    metric: str = "l2"  # of the errors; or cosine, top1 or function
    measure: str | None = None  # in words, with where they were measured
    made_up_inputs: str | None = None  # what they were of


@dataclass(frozen=True)
class ModelSpeed:
    model: str
    input_shapes: dict[str, list[int]]
    milliseconds: float  # of its fastest call


@dataclass(frozen=True)
class OpTypeSpeed:
    kind: str
    ops_a: int  # that MNN ran
    ops_b: int
    milliseconds_a: float
    milliseconds_b: float


@dataclass(frozen=True)
class SpeedReport:
    a: ModelSpeed
    b: ModelSpeed
    runtime: str
    speedup: float  # A's time over B's: the median of the rounds
    speedup_low: float  # these two are its 95% confidence interval
    speedup_high: float
    faster: str | None  # "a" or "b"; None if that interval includes 1
    rounds: int
    op_types: list[OpTypeSpeed]  # the largest difference first; empty if ops could not be timed
    made_up_inputs: str | None  # what they were of
    notes: list[str]
