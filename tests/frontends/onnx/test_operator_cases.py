from pathlib import Path

import pytest

from tests.frontends.onnx.operator_cases import FORMS, all_cases, judge

SHARDS = 8  # so that workers can share the cases


def expected_refusals(form):
    lines = Path(__file__).with_name("refused_cases.txt").read_text("utf-8").splitlines()[1:]
    return {f"test_{name}" for name, *forms in map(str.split, lines) if form in (forms or FORMS)}


def assert_right_unless_listed(runtime, folder, cases, form, optimize):
    refused, surprises = expected_refusals(form), {}
    for number, case in enumerate(cases):
        verdict = judge(runtime, case, form, folder / f"{number}.mnn", optimize)
        if verdict and not verdict.startswith("refused" if case.name in refused else "right"):
            surprises[case.name] = verdict
    assert len(cases) > 100 and surprises == {}


@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_case_is_right_or_is_listed_as_refused(runtime, tmp_path, shard):
    assert_right_unless_listed(runtime, tmp_path, all_cases()[shard::SHARDS], "given", optimize=True)


@pytest.mark.parametrize(("part", "form"), list(enumerate(FORMS)))
def test_so_is_every_other_form_before_the_optimizer(runtime, tmp_path, part, form):
    """A tenth of the cases in each form. benchmarks/convert.py runs them all."""
    assert_right_unless_listed(runtime, tmp_path, all_cases()[part::10], form, optimize=False)
