import json

from graphopt.cli import display
from graphopt.storage.stream import announce


def test_without_a_terminal_a_line_comes_now_and_then(monkeypatch, capsys):
    monkeypatch.setattr(display, "_FIRST_LINE_DELAY", 5)
    seconds = [1, 4, 6, 7, 15, 16, 75]
    progress = display.ProgressLines(iter([0, *seconds]).__next__)
    for second in seconds:
        progress("Trying\x1b each layer", second, 100)
    out, err = capsys.readouterr()
    assert out == ""
    assert err.splitlines() == [
        r"[0:06] Trying\x1b each layer: 6%",
        r"[0:16] Trying\x1b each layer: 16%",
        r"[1:15] Trying\x1b each layer: 75%",
    ]


def test_an_announcement_is_shown_at_once(capsys):
    announce(display.ProgressLines(), "This will take about 9 minutes.")
    assert capsys.readouterr() == ("", "This will take about 9 minutes.\n")


def test_an_announcement_suits_a_callback_that_divides():
    shares = []
    announce(lambda label, done, total: shares.append(done / total), "This will take long.")
    assert shares == [0]


def test_progress_stays_out_of_the_json(monkeypatch, cli, digits):
    monkeypatch.setattr(display, "_FIRST_LINE_DELAY", 0)
    result = cli("externalize", digits, "--json")
    assert json.loads(result.stdout)["external_records"] > 0
    assert result.stderr.count("\n") == 1 and "Writing digits.mnn" in result.stderr
