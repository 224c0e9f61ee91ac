"""Converted checkpoints on MNN's engine, against what transformers computes."""

import json

import numpy as np
import pytest
from safetensors import numpy as safetensors

import graphopt
from tests.llm.checkpoints import CONFIGS, EXPECTED, IDS, ROWS, make_checkpoint
from tests.support.devices import faults, launcher
from tests.support.llm import engine_of
from tests.support.places import listing


def error_of(folder, name, **target):
    """The tokens go in two parts, so that the cache takes part."""
    with engine_of(folder, **target) as engine:
        found = np.concatenate(list(engine.logits(IDS)))[ROWS]
    expected = np.load(EXPECTED)[name]
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("min_runtime", [None, "3.5.0"])
@pytest.mark.parametrize("name", CONFIGS)
def test_each_family_computes_what_transformers_does(name, min_runtime, tmp_path):
    report = graphopt.convert(
        make_checkpoint(tmp_path / "in", name), tmp_path / "out", fp16=True, min_runtime=min_runtime
    )
    assert error_of(tmp_path / "out", name) < 1e-3
    assert not faults(tmp_path / "out")
    assert report.min_runtime == (min_runtime or "3.6.1")


@pytest.mark.parametrize("name", ["llama", "qwen2"])
@pytest.mark.parametrize(("dtype", "shards"), [("float16", 1), ("bfloat16", 3)])
def test_each_way_to_store_a_checkpoint(name, dtype, shards, tmp_path):
    graphopt.convert(make_checkpoint(tmp_path / "in", name, dtype, shards), tmp_path / "out", fp32=True)
    assert error_of(tmp_path / "out", name) < 1e-3


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
@pytest.mark.parametrize(("options", "most"), [({}, 0.3), ({"bits": 8, "embedding_bits": 8}, 0.02)])
def test_quantized_folders_and_their_tables(name, options, most, tmp_path):
    graphopt.convert(make_checkpoint(tmp_path / "in", name), tmp_path / "out", plain=True, **options)
    assert error_of(tmp_path / "out", name) < most
    assert not faults(tmp_path / "out")


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
@pytest.mark.parametrize(
    ("runtime", "min_runtime", "precision"),
    [("mnn-3.5.0", "3.5.0", "high"), ("a76", None, "low"), ("a76", "3.5.0", "low"), ("a53", None, "high")],
)
def test_on_other_runtimes(name, runtime, min_runtime, precision, tmp_path):
    graphopt.convert(
        make_checkpoint(tmp_path / "in", name), tmp_path / "out", bits=8, min_runtime=min_runtime, plain=True
    )
    assert error_of(tmp_path / "out", name, python=launcher(runtime), precision=precision, low_memory=True) < 0.05


def test_the_defaults_and_the_files(cli, checkpoint, tmp_path):
    assert cli("convert", checkpoint, "-o", tmp_path / "out").exit_code == 0
    assert listing(tmp_path / "out") == [
        "config.json",
        "llm.mnn",
        "llm.mnn.weight",
        "llm_config.json",
        "tokenizer.mtok",
    ]
    tie = json.loads((tmp_path / "out" / "llm_config.json").read_bytes())["tie_embeddings"]
    assert (tie["quant_bit"], tie["quant_block"], tie["alpha_dtype"]) == (4, 64, "fp16")
    assert json.loads((tmp_path / "out" / "config.json").read_bytes())["dynamic_option"] == 2


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"intermediate_size": 96}, "gate_proj"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"tie_word_embeddings": False}, "lm_head.weight"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(changes, named, tmp_path):
    with pytest.raises(graphopt.GraphoptError, match=named):
        graphopt.convert(make_checkpoint(tmp_path / "in", **changes), tmp_path / "out", plain=True)
    assert listing(tmp_path) == ["in"]


def test_a_failure_while_rounding_leaves_nothing(checkpoint, tmp_path):
    weights = safetensors.load_file(checkpoint / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] = np.nan
    safetensors.save_file(weights, checkpoint / "model.safetensors")
    with pytest.raises(graphopt.GraphoptError, match="up_proj"):
        graphopt.convert(checkpoint, tmp_path / "out", plain=True)
    assert listing(tmp_path) == ["checkpoint"]


def test_a_checkpoint_is_never_overwritten(checkpoint):
    before = (checkpoint / "config.json").read_bytes()
    with pytest.raises(graphopt.FileError, match=r"config\.json"):
        graphopt.convert(checkpoint, checkpoint, plain=True)
    assert (checkpoint / "config.json").read_bytes() == before


def test_a_file_is_not_taken_for_the_folder(checkpoint, text):
    with pytest.raises(graphopt.FileError, match="it is a file"):
        graphopt.convert(checkpoint, text, plain=True)


def test_converting_again_replaces_the_folder(checkpoint, folder):
    graphopt.convert(checkpoint, folder, fp16=True)
    assert error_of(folder, "llama") < 1e-3


@pytest.mark.parametrize("differs", [True, False])
def test_a_tied_configuration_keeps_a_head_that_is_not_the_table(differs, tmp_path):
    checkpoint = make_checkpoint(tmp_path / "in", "qwen2" if differs else "llama", tie_word_embeddings=True)
    weights = safetensors.load_file(checkpoint / "model.safetensors")
    safetensors.save_file(
        {"lm_head.weight": weights["model.embed_tokens.weight"]} | weights, checkpoint / "model.safetensors"
    )
    graphopt.convert(checkpoint, tmp_path / "out", fp16=True)
    assert error_of(tmp_path / "out", "qwen2" if differs else "llama") < 1e-3
    assert any((tmp_path / "out").glob("embeddings*")) == differs


def test_an_adapter_beside_the_checkpoint_is_named(checkpoint, tmp_path):
    (checkpoint / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert any("LoRA adapter" in note for note in graphopt.convert(checkpoint, tmp_path / "out", plain=True).notes)
