"""`graphopt verify`."""

from typing import Any

from graphopt.analysis.verify.report import VerifyReport
from graphopt.api.verify import verify
from graphopt.cli.command import Argument, Command
from graphopt.cli.reports import say_comparison
from graphopt.runtime.options import Verify


def _run(**keywords: Any) -> VerifyReport:
    settings = Verify(**{name: keywords.pop(name) for name in Verify.DECLARED if name in keywords})
    return verify(settings=settings, **keywords)


COMMAND = Command(
    verify,
    lambda report, call: say_comparison(report, call.verbose),
    """Run two models on the same inputs, and compare their outputs.

    The exit code is 0 within the tolerance, 1 outside it, and 2 if the two could not be compared.""",
    [
        "model.onnx model.mnn",
        "model.mnn small.mnn --inputs samples/ --tolerance 0.05",
        "model.mnn --python ./on-phone --precision low",
    ],
    [
        Argument("a", "A", "The reference, which runs here in float32: .mnn, .onnx, an LLM folder or a checkpoint."),
        Argument("b", "B", "The model under test. Without it, A is run in the other place too.", is_required=False),
    ],
    run=_run,
    more_groups=[Verify.without()],
    is_negative=lambda report: not report.ok,
)
