"""`profile A B`. Nothing here depends on how long anything takes."""

import itertools
import json
import sys
import time

import numpy as np
import pytest

import graphopt
from graphopt.analysis.profile.comparison import by_op_type
from graphopt.mnn.tables import Op, OpType
from graphopt.runtime import race_worker
from graphopt.runtime.race import Entrant, Racetrack, least, ratio_of
from graphopt.runtime.runnable import Runnable
from tests.devices.forms import FORMS
from tests.support.devices import launcher
from tests.support.nets import Builder
from tests.support.places import FIXTURES

DIGITS = FIXTURES / "digits.mnn"
CPU = {"backend": 0, "numThread": 1}


def chain(path, convolutions, side=8, tanh=False):
    b = Builder()
    x = b.input(1, 8, side, side)
    for _ in range(convolutions):
        x = b.conv(x, 8, 8)
    if tanh:
        b.unary("TANH", x)
    return b.write(path)


def rounds_of(times):
    return [{0: each} for each in times]


@pytest.mark.parametrize(("count", "low", "high"), [(6, 1, 6), (8, 1, 8), (9, 2, 8), (12, 3, 10), (20, 6, 15)])
def test_the_interval_has_the_ranks_of_the_sign_test(count, low, high):
    times = np.random.default_rng(0).permutation(count) + 1
    assert ratio_of(rounds_of(2 * times), rounds_of([2] * count)) == ((count + 1) / 2, low, high)


def test_a_slow_spell_and_a_stall_change_nothing():
    a, b = rounds_of([3, 3, 12, 12, 12, 3, 90, 3, 3]), rounds_of([2, 2, 8, 8, 8, 2, 2, 2, 70])
    assert ratio_of(a, b) == (1.5, 1.5, 1.5)
    assert least([{0: 10.4, 1: 1}, {0: 2.5, 1: 7}, {0: 10.6, 1: 2}]) == {0: 2.5, 1: 1}


def test_the_models_alternate_and_the_warm_up_is_not_counted(monkeypatch, tmp_path):
    calls = []

    class Counter:
        def __init__(self, job, clock):
            self.name = job["name"]

        def time(self, inputs):
            calls.append(self.name + inputs["in/put"])
            return {0: len(calls)}

    monkeypatch.setattr(race_worker, "CallTimer", Counter)
    monkeypatch.chdir(tmp_path)
    race = race_worker.Race({"by_op": False, "config": CPU, "models": [{"name": n, "folder": "."} for n in "AB"]})
    found = race.run({"seconds": 0, "samples": 1, "0/0/in/put": "a", "0/1/in/put": "b"})
    assert calls == ["Bb", "Aa", "Aa", "Bb", "Bb", "Aa"]
    assert found["seconds/0"].ravel().tolist() == [3, 6] and found["seconds/1"].ravel().tolist() == [4, 5]


@pytest.mark.parametrize(("tick", "backend", "is_used"), [(1e-6, 0, True), (0.0156, 0, False), (1e-6, 3, False)])
def test_cpu_time_is_used_only_where_it_is_fine_and_all_of_the_work(tick, backend, is_used, monkeypatch):
    monkeypatch.setattr(time, "thread_time", itertools.count(0, tick).__next__)
    assert race_worker.clock_for(CPU | {"backend": backend}) is (time.thread_time if is_used else time.perf_counter)


def test_each_model_keeps_its_own_rounds_whichever_is_loaded_first(tmp_path):
    entrants = []
    for convolutions in (1, 3):
        model = graphopt.load(chain(tmp_path / "m.mnn", convolutions))
        for number, op in enumerate(model.net.oplists):
            op.name = str(number)
        model.save(path := tmp_path / f"{convolutions}.mnn")
        entrants.append(Entrant(Runnable.of(path), [{"x": np.ones((1, 8, 8, 8), np.float32)}] * 2))
    with Racetrack() as track:
        a, b = track.race(entrants, 0, by_op=True)
    assert [set(each) - {-1} for each in a] == [{1}] * 6 and [set(each) - {-1} for each in b] == [{1, 2, 3}] * 6


def test_op_types_are_summed_and_the_largest_difference_is_first():
    a = {Op(type=OpType.Convolution): 4, Op(type=OpType.Convolution): 5, Op(type=OpType.ReLU): 3}
    rows = by_op_type(a, {Op(type=OpType.Convolution): 8, None: 2})
    assert [tuple(vars(row).values()) for row in rows] == [
        ("ReLU", 1, 0, 3, 0),
        ("added by MNN", 0, 0, 0, 2),
        ("Convolution", 2, 1, 9, 8),
    ]


@pytest.mark.parametrize("flags", [[], ["--python", sys.executable]], ids=["here", "sent"])
def test_the_report(flags, cli, tmp_path):
    a, b = chain(tmp_path / "a.mnn", 3), chain(tmp_path / "b.mnn", 1, tanh=True)
    report = json.loads(cli("profile", a, b, "--json", *flags).stdout)
    counts = {row["kind"]: (row["ops_a"], row["ops_b"]) for row in report["op_types"]}
    assert (counts["Convolution"], counts["UnaryOp"]) == ((3, 1), (0, 1))
    low, high = report["speedup_low"], report["speedup_high"]
    assert 0 < low <= report["speedup"] <= high and report["rounds"] >= 6
    assert report["faster"] == ("b" if low > 1 else "a" if high < 1 else None)
    assert (report["a"]["model"], report["b"]["model"], report["notes"]) == (str(a), str(b), [])


def test_models_of_other_sizes_get_their_own_inputs(cli, tmp_path):
    said = cli("profile", chain(tmp_path / "a.mnn", 1), chain(tmp_path / "b.mnn", 1, side=16)).stdout
    expected = "95% confidence", "[1, 8, 8, 8]", "[1, 8, 16, 16]", "Convolution", "made up", "different shapes"
    assert all(words in said for words in expected)


def test_a_model_with_a_loop_gets_a_total():
    onnx, sample = FORMS["loop"]
    model = graphopt.from_onnx(onnx)
    report = graphopt.profile(model, model, inputs=iter([sample]))
    assert report.a.milliseconds > 0 and report.b.milliseconds > 0 and report.made_up_inputs is None
    assert report.op_types == [] and "Module API" in report.notes[0]


@pytest.mark.parametrize(("name", "precision", "words"), [("a76", "low", "float16"), ("mnn-3.0.0", "high", "3.0.0")])
def test_on_another_runtime(name, precision, words):
    report = graphopt.profile(DIGITS, DIGITS, python=launcher(name), precision=precision)
    assert words in report.runtime and report.op_types and all(row.ops_a == row.ops_b for row in report.op_types)


@pytest.mark.parametrize("flags", [["--bits", 8], ["--int8"], ["--metric", "l2"], ["--html", "p.html"]], ids=str)
def test_options_for_one_model_are_refused(flags, cli):
    result = cli("profile", DIGITS, DIGITS, *flags)
    assert result.exit_code == 2 and f"{flags[0]} is for one model" in result.stderr
