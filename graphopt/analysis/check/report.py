"""The result of `check`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning"]
    code: str  # stable, for scripts; docs/reference/checking.md lists them
    message: str


@dataclass(frozen=True)
class CheckReport:
    model: str
    ok: bool  # there is no error; there may be warnings
    fingerprint: Literal["matches", "differs", "none", "unchecked"]
    findings: list[Finding]
    min_runtime: str = "3.0.0"  # the oldest MNN release that runs it
    min_runtime_reason: str | None = None  # what rules out those before
