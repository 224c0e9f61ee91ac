"""`graphopt check`."""

from graphopt.analysis.check.report import CheckReport
from graphopt.api.inspect import check
from graphopt.cli.command import MODEL, Call, Command
from graphopt.cli.display import say, say_some
from graphopt.cli.reports import say_min_runtime
from graphopt.text import count


def _show(report: CheckReport, call: Call) -> None:
    errors = sum(finding.severity == "error" for finding in report.findings)
    matches = "; the weight file matches its fingerprint" if report.fingerprint == "matches" else ""
    say(f"{report.model} is sound{matches}." if report.ok else f"{report.model} has {count(errors, 'error')}.")
    say_min_runtime(report)
    say_some([f"{finding.severity}: {finding.message} [{finding.code}]" for finding in report.findings], call.verbose)


COMMAND = Command(
    check,
    _show,
    """Look for what would crash MNN or make it answer wrongly, without running MODEL.

    The exit code is 0 if MODEL is sound, 1 if it is not, and 2 if it is not a model at all.""",
    ["model.mnn", "model.mnn --min-runtime 3.0.0"],
    [MODEL],
    is_negative=lambda report: not report.ok,
)
