"""Calibrating by default, measuring the KL, and choosing widths."""

import json
import random

import numpy as np
import pytest

import graphopt
from graphopt import Verify
from graphopt.files.load import load_document
from graphopt.graph.program import Program
from graphopt.llm import samples
from graphopt.llm.calibration import Calibration
from graphopt.llm.divergence import Predictions
from graphopt.llm.engine import tokenizer_of
from graphopt.llm.plan import plan_widths
from graphopt.llm.sensitivity import kl_of_each
from graphopt.llm.stages import Stages
from graphopt.quantization.options import QuantizeOptions
from graphopt.quantization.pipeline import no_progress
from graphopt.quantization.rounding import round_layers
from graphopt.runtime.metrics import Distance
from graphopt.runtime.process import Runtime
from tests.llm.checkpoints import IDS, TEXT, make_checkpoint
from tests.llm.families import make_family
from tests.support.devices import faults, launcher
from tests.support.llm import edit_json, engine_of, greedy_answer, make_llm_folder


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_default_says_its_cost_first_and_its_loss_last(cli, checkpoint, tmp_path):
    result = cli("convert", checkpoint, "-o", tmp_path / "out")
    assert result.exit_code == 0, result.output
    assert "will take about" in result.stderr.splitlines()[0] and "of memory" in result.stderr.splitlines()[0]
    loss, _, reply = result.stdout.splitlines()[-3:]
    assert reply.startswith('Asked "What is the capital of France?", it replies: ')
    # `verify` runs the whole float model on the engine, and so shares no step with the stages.
    measured = graphopt.verify(checkpoint, tmp_path / "out", Verify(low_memory=True)).outputs[0].kl_divergence
    assert float(loss.removeprefix("The KL from the original is ").split()[0]) == pytest.approx(measured, rel=0.01)
    graphopt.convert(checkpoint, tmp_path / "plain", plain=True)
    assert measured < 0.7 * graphopt.verify(checkpoint, tmp_path / "plain").outputs[0].kl_divergence


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5", "lfm2"])
def test_the_stages_compute_what_the_engine_does(name, tmp_path):
    graphopt.convert(make_family(tmp_path / "in", name), tmp_path / "out", fp16=True)
    program = Program(load_document(tmp_path / "out"))
    stages, held_out = Stages(program), [IDS, IDS[::-1]]  # of one length, which makes LinearAttention keep its state
    assert len(stages.stages) == 2 * program.document.companions.setting("layer_nums") + 1
    plan = plan_widths(program, QuantizeOptions(fp16=True), None, [16]).plan
    calibration = Calibration(stages, samples.Samples([], [], held_out), plan)
    list(calibration.compensations())
    predictions = Predictions(stages, held_out, calibration.held_out_states())
    with engine_of(tmp_path / "out") as engine, Runtime() as runtime:
        for ids, found in zip(held_out, predictions.logits(runtime), strict=True):
            assert Distance.between(np.concatenate(list(engine.logits(ids))), found).relative_l2 < 1e-4


def test_the_probes_foresee_what_a_layer_costs(checkpoint, tmp_path):
    graphopt.convert(checkpoint, tmp_path / "float", fp16=True)
    program = Program(load_document(tmp_path / "float"))
    plan = plan_widths(program, QuantizeOptions(bits=4, block=64), None, [4]).plan
    foreseen = kl_of_each(Stages(program), round_layers(plan, None, no_progress).results, [IDS], no_progress)
    with engine_of(tmp_path / "float") as engine:
        expected = np.concatenate(list(engine.logits(IDS)))
    by_cost = sorted(foreseen, key=foreseen.get)
    for layer in by_cost[0], by_cost[len(by_cost) // 2], by_cost[-1]:
        others = [other.name for other in foreseen if other is not layer]
        graphopt.quantize(tmp_path / "float", tmp_path / "one", 4, block=64, skip=others, plain=True)
        with engine_of(tmp_path / "one") as engine:
            distance = Distance("logits")
            distance.add(expected, np.concatenate(list(engine.logits(IDS))))
        assert 0.5 < foreseen[layer] / distance.kl_divergence < 2


def test_a_size_counts_every_file_and_its_recipe_gives_the_same_bytes(short_text, tmp_path):
    source, recipe = make_checkpoint(tmp_path / "in", "qwen2"), tmp_path / "recipe.toml"
    report = graphopt.convert(source, tmp_path / "out", max_size=185_000, widths=(4, 6, 8, 16), save_recipe=recipe)
    assert 180_000 < sum(map(len, files_of(tmp_path / "out").values())) <= 185_000
    encodings = {layer.name: layer.encoding_after for layer in report.quantize.layers}
    assert encodings["/embed_tokens"] in ("int4", "int8") and len(set(encodings.values())) > 1
    assert report.quantize.language.widened and report.quantize.language.kl_divergence < 0.005
    assert not faults(tmp_path / "out")
    graphopt.convert(source, tmp_path / "again", recipe=recipe)
    assert files_of(tmp_path / "again") == files_of(tmp_path / "out")


def test_layers_are_widened_until_the_default_limit_holds(short_text, checkpoint, monkeypatch, tmp_path):
    monkeypatch.setattr("graphopt.llm.quantize.INTEGER_KL", 0.008)  # random weights lose little
    edit_json(checkpoint / "tokenizer_config.json", chat_template=None)  # a base model
    narrow = graphopt.convert(checkpoint, tmp_path / "narrow", max_error="none").quantize
    assert narrow.language.kl_divergence > 0.008 and not narrow.language.widened
    assert any("noticeably worse" in note for note in narrow.notes)
    wide = graphopt.convert(checkpoint, tmp_path / "wide").quantize
    assert wide.language.kl_divergence <= 0.008
    assert set(wide.language.widened) == {layer.name for layer in wide.layers if layer.encoding_after != "int4"}
    assert 0 < len(wide.language.widened) < len(wide.layers)


@pytest.mark.parametrize(
    ("limits", "said"),
    [({"max_size": "10kB"}, "its weights take at least"), ({"max_error": 1e-7, "widths": (4, 8)}, "most accurate")],
)
def test_a_limit_that_cannot_be_met_writes_nothing(limits, said, short_text, checkpoint, tmp_path):
    with pytest.raises(graphopt.UnsupportedError, match=said):
        graphopt.convert(checkpoint, tmp_path / "out", **limits)
    assert not (tmp_path / "out").exists()


def test_a_folder_that_cannot_be_run_on_text_is_written_only_from_8_bits_up(tmp_path):
    folder = make_llm_folder(tmp_path / "llm").parent
    with pytest.raises(graphopt.UnsupportedError, match="`plain=True`"):
        graphopt.quantize(folder, tmp_path / "out", 4)
    report = graphopt.quantize(folder, tmp_path / "out", 8).quantize
    assert report.layers and report.language is None and any("unmeasured" in note for note in report.notes)


def test_a_long_text_is_split_and_a_short_one_only_calibrates(folder, text, tmp_path):
    words, lines = TEXT.split(), tmp_path / "lines.jsonl"
    lines.write_text("\n".join(json.dumps(" ".join(random.Random(n).choices(words, k=60))) for n in range(80)))
    with tokenizer_of(load_document(folder)) as engine:
        long, short = samples.samples_of(engine, lines), samples.samples_of(engine, text)
        assert short.calibration == [engine.tokens(TEXT)] and not short.are_measured_on_given_text
    starts = [tuple(ids[:20]) for part in long[:3] for ids in part]
    assert long.are_measured_on_given_text and len(set(starts)) == len(starts) == 80
    assert samples.tokens_in(long.held_out) >= 1024 and len(long.calibration) >= 60


@pytest.fixture
def odd_widths(checkpoint, tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('[[rule]]\nlayers = "*mlp*"\nbits = 5\n')
    graphopt.convert(checkpoint, tmp_path / "out", bits=6, recipe=recipe, plain=True)
    return tmp_path / "out"


def test_5_and_6_bits_survive_a_second_launch_with_mmap(odd_widths, tmp_path):
    (tmp_path / "cache").mkdir()
    first, second = (greedy_answer(odd_widths, IDS, use_mmap=True, tmp_path=str(tmp_path / "cache")) for _ in range(2))
    assert first == second == greedy_answer(odd_widths, IDS) != "[]"


def test_5_and_6_bits_run_on_arm_in_float16(odd_widths):
    def logits(**target):
        with engine_of(odd_widths, **target) as engine:
            return np.concatenate(list(engine.logits(IDS)))

    on_arm = logits(python=launcher("a76"), precision="low", low_memory=True)
    assert Distance.between(logits(), on_arm).relative_l2 < 0.05
