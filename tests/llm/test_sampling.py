"""A checkpoint's generation settings, on the engine's own sampler."""

import json

import numpy as np
import pytest

import graphopt
from graphopt.frontends.huggingface.sampler import sampler_of
from tests.llm.checkpoints import IDS
from tests.support.llm import edit_json, engine_of, greedy_answer


def reply(checkpoint, folder, **generation):
    edit_json(checkpoint / "generation_config.json", **generation)
    graphopt.convert(checkpoint, folder, fp16=True)
    sampler = json.loads((folder / "config.json").read_bytes())["sampler_type"]
    return json.loads(greedy_answer(folder, IDS, sampler_type=sampler))


def ranks_of(answer, folder, penalty=1.0):
    """Of each token among the scores, after the penalty as transformers defines it."""
    with engine_of(folder) as engine:
        rows = np.concatenate(list(engine.logits(IDS + answer)))[len(IDS) - 1 :]
    ranks = []
    for at, token in enumerate(answer):
        scores, seen = rows[at], IDS + answer[:at]
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        ranks.append(int((scores > scores[token]).sum()))
    return ranks


@pytest.mark.parametrize(
    "generation",
    [
        {},
        {"do_sample": False, "temperature": 5.0, "top_k": 0},
        {"do_sample": True, "temperature": 0},
        {"repetition_penalty": 1.8},
        {"do_sample": True, "top_k": 1, "repetition_penalty": 1.8},
    ],
)
def test_the_best_token_is_taken(generation, checkpoint, tmp_path):
    answer = reply(checkpoint, tmp_path / "out", **generation)
    assert set(ranks_of(answer, tmp_path / "out", generation.get("repetition_penalty", 1.0))) == {0}
    assert any(ranks_of(answer, tmp_path / "out")) == ("repetition_penalty" in generation)


def test_a_top_k_of_zero_leaves_every_token(checkpoint, tmp_path):
    """Twelve draws from 448 even chances all fall in the first 50 once in 10**11 runs."""
    answer = reply(checkpoint, tmp_path / "out", do_sample=True, top_k=0, temperature=1e4, suppress_tokens=[1, 2])
    assert len(answer) == 12 and max(ranks_of(answer, tmp_path / "out")) >= 50


def test_absent_keys_mean_what_they_do_to_transformers():
    expected = {"sampler_type": "mixed", "mixed_samplers": ["topK", "temperature"], "top_k": 50, "temperature": 1.0}
    assert sampler_of({"do_sample": True}) == expected
    assert sampler_of({"do_sample": True, "top_p": 0.8})["mixed_samplers"] == ["topK", "topP", "temperature"]


def test_without_a_file_of_their_own_they_come_from_the_configuration(checkpoint, tmp_path):
    (checkpoint / "generation_config.json").unlink()
    edit_json(checkpoint / "config.json", do_sample=True, top_k=7)
    graphopt.convert(checkpoint, tmp_path / "out", plain=True)
    assert json.loads((tmp_path / "out" / "config.json").read_bytes())["top_k"] == 7


@pytest.mark.parametrize(
    "change",
    [{"min_p": 0.05}, {"num_beams": 4}, {"repetition_penalty": 0.9}, {"top_k": "40"}, {"eos_token_id": "</s>"}],
)
def test_what_the_engine_cannot_apply_is_refused_by_name(change, checkpoint, tmp_path):
    edit_json(checkpoint / "generation_config.json", do_sample=True, **change)
    with pytest.raises(graphopt.GraphoptError, match=rf"generation_config\.json.*`{next(iter(change))}`"):
        graphopt.convert(checkpoint, tmp_path / "out", plain=True)
