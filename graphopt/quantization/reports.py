"""The result of `quantize`. It has a file of its own so that naming it does not import NumPy."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class QuantizedLayer:
    name: str
    kind: str  # the op's type, "Embedding" or "Recurrent"
    shape: list[int]
    encoding_before: str
    encoding_after: str
    bytes_before: int  # weights and scales, without the bias
    bytes_after: int
    block: int | None  # input channels that share a scale; None for a whole row, and for floats
    calibrated: bool
    error: float  # relative L2, of the weights
    note: str | None  # why it did not get just what was asked for
    computes_in_int8: bool = False
    widened: bool = False  # it has more bits than were asked for, or stays in float, to meet the limit on the error


@dataclass(frozen=True)
class UntouchedLayer:
    name: str
    kind: str
    encoding: str
    bytes: int
    reason: str


@dataclass(frozen=True)
class Int8Report:
    convolutions: int  # that compute in int8; dense layers are convolutions too
    all_convolutions: int
    multiply_add_share: float  # of all that the model does on the first sample
    casts: int  # between float and int8, in each run


@dataclass(frozen=True)
class LanguageReport:
    """How a language model's predictions compare with those of the input, on text that it was not calibrated on."""

    kl_divergence: float  # the mean for a token, on MNN's LLM engine with `memory: low`
    top1_agreement: float
    calibrated_on: str  # "default" for graphopt's own text, "given" for the caller's, or "self"
    calibration_tokens: int
    measured_on: str  # "default" or "given"
    held_out_tokens: int
    widened: list[str]  # the layers that got more than their narrowest width
    prompt: str
    reply: str  # the start of the most likely one


@dataclass(frozen=True)
class EmbeddingReport:
    """The cosines of an embedding model's vectors with those of the input, on the engine, on held-out sentences."""

    worst_cosine: float
    mean_cosine: float
    worst_cosine_in_low_memory: float | None  # with `memory: low`, where that was tried and not chosen
    measured_on: str  # "default" for graphopt's own sentences, or "given" for the caller's


@dataclass(frozen=True)
class QuantizeReport:
    """Weights that an embedding table shares with a layer are counted for both."""

    bytes_before: dict[str, int]  # by encoding
    bytes_after: dict[str, int]
    layers: list[QuantizedLayer]
    left_alone: list[UntouchedLayer]
    output_error: float | None  # None if the model was not run
    held_out_samples: int
    recipe: str  # TOML that makes the same choices again
    notes: list[str] = field(default_factory=list)
    int8: Int8Report | None = None
    language: LanguageReport | None = None
    measure: str | None = None  # what `output_error` is, such as "relative L2 before the final Softmax"
    measured_on: str | None = None  # such as "16 held-out samples"
    made_up_samples: bool = False
    max_error: float | None = None  # the limit that it was held to
    unmeasured: str | None = None  # why the model could not be run
    embedding: EmbeddingReport | None = None
