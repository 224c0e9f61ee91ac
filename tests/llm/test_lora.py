"""Checkpoints with an adapter merged, on MNN's engine, against what PEFT computes with that adapter loaded."""

import json
import shutil

import numpy as np
import pytest
from safetensors import numpy as safetensors

import graphopt
from graphopt.frontends.huggingface import lora
from tests.llm.adapters import CASES, EXPECTED, ROWS, make_adapter
from tests.llm.checkpoints import IDS, make_checkpoint, make_tokenizer
from tests.support.llm import edit_json, engine_of
from tests.support.places import listing

QUERIES = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.fixture
def adapter(tmp_path):
    return make_adapter(tmp_path / "adapter")


def edit_tensors(path, edit):
    safetensors.save_file(edit(safetensors.load_file(path)), path)


def error_of(folder, case):
    with engine_of(folder) as engine:
        found = np.concatenate(list(engine.logits(IDS)))[ROWS]
    expected = np.load(EXPECTED)[case]
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("case", CASES)
def test_each_variant_computes_what_peft_does(case, tmp_path):
    checkpoint = make_checkpoint(tmp_path / "in", CASES[case][0], "bfloat16")
    graphopt.convert(checkpoint, tmp_path / "out", lora=make_adapter(tmp_path / "adapter", case), fp16=True)
    assert error_of(tmp_path / "out", case) < 3e-3
    if CASES[case][0] in ("llama", "qwen3"):
        parts_them = case in ("tied table", "tied head", "saved table", "more tokens, saved head")
        assert any((tmp_path / "out").glob("embeddings*")) == parts_them


def test_an_adapter_that_was_trained_inside_a_larger_model_fits_and_is_in_the_reference(checkpoint, adapter, text):
    def rename(tensors):
        vision = {"base_model.model.model.vision_tower.q_proj.lora_A.weight": np.ones((4, 8), "f4")}
        return vision | {name.replace(".layers", ".language_model.layers"): each for name, each in tensors.items()}

    edit_tensors(adapter / lora.ADAPTER_WEIGHTS, rename)
    out, settings = adapter.parent / "out", graphopt.Verify(inputs=text, tolerance=1e-3)
    report = graphopt.convert(checkpoint, out, lora=adapter, bits=8, plain=True, verify=settings)
    assert report.verification.ok and error_of(out, "plain") < 0.02
    assert any("trained on 'tiny/base'" in note for note in report.notes)


def test_any_slice_of_a_merged_tensor_is_that_part_of_the_whole(monkeypatch):
    monkeypatch.setattr(lora, "CHUNK_VALUES", 12)
    matrix = np.arange(35, dtype=np.float32).reshape(7, 5)
    payload = lora._Rows(lambda start, stop: matrix[start:stop], 20, 0, matrix.nbytes)
    for start in range(0, 140, 4):
        for size in range(0, 141 - start, 4):
            assert payload.slice(start, 140 - start).slice(0, size).read() == matrix.tobytes()[start : start + size]


def test_the_adapter_brings_its_tokenizer_and_template(checkpoint, tmp_path):
    adapter, tokenizer = make_adapter(tmp_path / "adapter", "more tokens"), make_tokenizer("llama")
    tokenizer.add_special_tokens(["<|tool|>"])
    tokenizer.save(str(adapter / "tokenizer.json"))
    template = "{% for message in messages %}<|tool|>{{ message['content'] }}{% endfor %}"
    (adapter / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>", "chat_template": template}))
    (checkpoint / "chat_template.jinja").write_text("{{ messages[0]['content'] }}")
    report = graphopt.convert(checkpoint, tmp_path / "out", lora=adapter, fp16=True)
    with engine_of(tmp_path / "out") as engine:
        assert engine.tokens([{"role": "user", "content": "Hi"}]) == tokenizer.encode("<|tool|>Hi").ids
    assert any("come from the adapter" in note for note in report.notes)
    (adapter / "tokenizer.json").unlink()
    with pytest.raises(graphopt.UnsupportedError, match=r"no tokenizer\.json"):
        graphopt.convert(checkpoint, tmp_path / "out", lora=adapter, fp16=True)


@pytest.mark.parametrize(
    "change",
    [
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        *({"init_lora_weights": name} for name in ("pissa_niter_4", "olora", "loftq", "corda", "lora_ga")),
        {"alora_invocation_tokens": [5]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"trainable_token_indices": [3]},
        {"target_parameters": ["mlp.up_proj.weight"]},
        {"use_qalora": True},
        {"use_next_years_idea": True},
        {"rank_pattern": {"(": 4}},
    ],
)
def test_a_variant_that_is_not_computed_is_refused_by_name(change, checkpoint, adapter, tmp_path):
    edit_json(adapter / "adapter_config.json", **change)
    with pytest.raises(graphopt.GraphoptError, match=f"adapter.*`{next(iter(change))}`"):
        graphopt.convert(checkpoint, tmp_path / "out", lora=adapter, plain=True)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t | {f"{QUERIES}.lora_E": np.ones(4, "f4")}, "lora_E', which graphopt does not compute"),
        (lambda t: t | {f"{QUERIES}.lora_magnitude_vector": np.ones(64, "f4")}, "its configuration rules out"),
        (lambda t: t | {"base_model.model.score.weight": np.ones((2, 64), "f4")}, "another model.*'score.weight'"),
        (lambda t: t | {f"{QUERIES}.lora_A.weight": np.ones((4, 96), "f4")}, r"another model, 'tiny/base'.*\[4, 64\]"),
        (lambda t: t | {f"{QUERIES}.lora_A.weight": np.full((4, 64), np.nan, "f4")}, "NaN"),
        (lambda t: {k: v for k, v in t.items() if k != f"{QUERIES}.lora_B.weight"}, "lacks the tensor 'lora_B'"),
        (lambda t: {k: v for k, v in t.items() if "layers.1" not in k}, "another model.*nothing for that layer"),
        (lambda t: {k.replace("layers.1", "layers.2"): v for k, v in t.items()}, "another model.*checkpoint lacks"),
        (lambda t: {}, "no tensors"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(edit, message, checkpoint, adapter, tmp_path):
    edit_tensors(adapter / lora.ADAPTER_WEIGHTS, edit)
    with pytest.raises(graphopt.GraphoptError, match=message):
        graphopt.convert(checkpoint, tmp_path / "out", lora=adapter, plain=True)
    assert not (tmp_path / "out").exists()


def test_a_misplaced_adapter_is_told_what_to_do(checkpoint, adapter, tmp_path, cli):
    said = cli("convert", adapter, "-o", tmp_path / "out").stderr
    assert f"convert the model that it is for, 'tiny/base', with --lora {adapter}" in said
    with pytest.raises(graphopt.OptionError, match="needs a Hugging Face checkpoint"):
        graphopt.convert(tmp_path / "model.onnx", tmp_path / "out", lora=adapter)
    with pytest.raises(graphopt.FileError, match="not the folder of a PEFT adapter"):
        graphopt.convert(checkpoint, tmp_path / "out", lora=checkpoint, plain=True)

    shutil.copytree(adapter, checkpoint, dirs_exist_ok=True)
    assert any("left out" in note for note in graphopt.convert(checkpoint, tmp_path / "out", plain=True).notes)
    merged = graphopt.convert(checkpoint, tmp_path / "out", lora=checkpoint, plain=True)
    assert not any("left out" in note for note in merged.notes)

    (adapter / lora.ADAPTER_WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(graphopt.FormatError, match="pickled"):
        graphopt.convert(checkpoint, tmp_path / "out", lora=adapter, plain=True)


def test_the_output_may_not_go_among_the_files_of_the_adapter(checkpoint, adapter):
    shutil.copy(checkpoint / "config.json", adapter)
    before = listing(adapter)
    for output in (adapter, adapter / "llm.mnn"):
        with pytest.raises(graphopt.FileError, match="folder of an input"):
            graphopt.convert(checkpoint, output, lora=adapter, plain=True, force=True)
    assert listing(adapter) == before


def test_an_embedding_model_takes_the_weights_and_the_pooling_of_its_adapter(tmp_path):
    def add_modules(folder, pooling):
        kinds = {"": "Transformer", "1_Pooling": "Pooling"}
        modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": pooling}))
        (folder / "modules.json").write_text(json.dumps(modules))
        make_tokenizer("llama3").save(str(folder / "tokenizer.json"))  # which adds a token to each text
        return folder

    base = add_modules(make_checkpoint(tmp_path / "base", "qwen3"), "lasttoken")
    by_hand = add_modules(make_checkpoint(tmp_path / "by hand", "qwen3"), "mean")
    adapter = add_modules(make_adapter(tmp_path / "adapter"), "mean")
    edit_tensors(adapter / lora.ADAPTER_WEIGHTS, lambda tensors: {k: v for k, v in tensors.items() if "up_proj" in k})
    factors, weights = safetensors.load_file(adapter / lora.ADAPTER_WEIGHTS), by_hand / "model.safetensors"
    merged = safetensors.load_file(weights)
    for layer in ("model.layers.0.mlp.up_proj", "model.layers.1.mlp.up_proj"):
        b, a = (factors[f"base_model.model.{layer}.lora_{role}.weight"] for role in "BA")
        merged[f"{layer}.weight"] += 6 / 4 * b @ a
    safetensors.save_file(merged, weights)

    graphopt.convert(base, tmp_path / "found", lora=adapter, fp32=True)
    graphopt.convert(by_hand, tmp_path / "expected", fp32=True)
    found, expected = (graphopt.embed(tmp_path / name, "The ferry leaves.") for name in ("found", "expected"))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    with pytest.raises(graphopt.OptionError, match="only an adapter"):
        graphopt.convert(adapter, tmp_path / "out")
    with pytest.raises(graphopt.OptionError, match="embedding model, which gives vectors and cannot chat"):
        graphopt.chat(tmp_path / "found", "Hi")
