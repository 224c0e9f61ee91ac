"""The end of the report on a quantized language model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphopt.cli.display import say
from graphopt.runtime.options import INTEGER_KL
from graphopt.text import count, some_names

if TYPE_CHECKING:
    from graphopt.quantization.reports import LanguageReport

_TEXTS = {"default": "built-in text", "given": "your text", "self": "the model's own text"}


def say_language(report: LanguageReport) -> None:
    say(f"Calibrated on {count(report.calibration_tokens, 'token')} of {_TEXTS[report.calibrated_on]}.")
    if report.widened:
        say(f"Widened {count(len(report.widened), 'layer')}: {some_names(report.widened, 2)}.")
    say(
        f"The KL from the original is {report.kl_divergence:.3g} on {count(report.held_out_tokens, 'held-out token')} "
        f"of {_TEXTS[report.measured_on]}. Below {INTEGER_KL:g} is usually fine."
    )
    say(f"The two choose the same next token {report.top1_agreement:.0%} of the time.")
    say(f'Asked "{report.prompt}", it replies: {" ".join(report.reply.split())}')
