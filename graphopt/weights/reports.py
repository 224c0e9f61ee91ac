"""What the `weights` commands return."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Statistics:
    """The first four are over the finite values, and None if there are none."""

    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    zeros: int
    non_finite: int


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: list[int]
    dtype: str  # of the decoded values
    encoding: str  # of the stored ones
    bytes: int  # as stored, with any scales
    statistics: Statistics | None


@dataclass(frozen=True)
class ProgramPort:
    """An input or an output of a Paddle program. A dynamic dimension is -1."""

    name: str
    shape: list[int]
    dtype: str


@dataclass(frozen=True)
class LeftOut:
    name: str
    reason: str


@dataclass(frozen=True)
class WeightsReport:
    source: str
    format: str
    tensors: list[TensorInfo]
    inputs: list[ProgramPort]
    outputs: list[ProgramPort]
    left_out: list[LeftOut]
    notes: list[str]


@dataclass(frozen=True)
class ExportReport:
    source: str
    output: str
    format: str
    tensors: list[str]
    bytes: int
    left_out: list[LeftOut]
    notes: list[str]


@dataclass(frozen=True)
class Filled:
    name: str
    sources: list[str]  # empty for literal values
    encoding: str
    changed: bool  # False if the model already held these very values
