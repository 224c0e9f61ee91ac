"""`graphopt diff`."""

from graphopt.analysis.diff.report import DiffReport
from graphopt.api.inspect import diff
from graphopt.cli.command import Argument, Call, Command
from graphopt.cli.display import say, say_some
from graphopt.text import count

_MARKS = {"added": "+", "removed": "-"}


def _show(report: DiffReport, call: Call) -> None:
    if report.same:
        say(f"{report.a} and {report.b} have the same {count(report.ops_a, 'op')} and the same weights.")
        return
    total = count(len(report.differences), "difference")
    say(f"{total} between {report.a} ({count(report.ops_a, 'op')}) and {report.b} ({count(report.ops_b, 'op')}).")
    say_some([f"{_MARKS.get(item.kind, '~')} {item.message}" for item in report.differences], call.verbose)


COMMAND = Command(
    diff,
    _show,
    """Compare the ops and weights of two models. How each is stored makes no difference.

    The exit code is 0 if they are the same, and 1 if not.""",
    ["model.mnn external.mnn", "model.mnn small.mnn --html diff.html"],
    [Argument("a", "A", "The first model."), Argument("b", "B", "The second model.")],
    is_negative=lambda report: not report.same,
)
