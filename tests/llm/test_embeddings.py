"""Embedding folders on the engine, against sentence-transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from tokenizers import Tokenizer

import graphopt
from tests.llm.checkpoints import TEXT
from tests.llm.embedding_models import EXPECTED, MODELS, TEXTS, make_embedding_model, write_files
from tests.support.devices import avoidable, faults, launcher
from tests.support.downloads import download
from tests.support.llm import edit_json


def errors(found, wanted):
    return np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def on_one_thread(folder):
    edit_json(folder / "config.json", thread_num=1)
    return folder


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The float folder of each model, made once. Its checkpoint is `in`, beside it."""
    root = tmp_path_factory.mktemp("embeddings")

    def folder_of(name):
        if not (folder := root / name / "out").exists():
            checkpoint = make_embedding_model(root / name / "in", name)
            graphopt.convert(checkpoint, folder, fp32=True, plain=True)
        return on_one_thread(folder)

    return folder_of


@pytest.fixture
def model(tmp_path):
    return make_embedding_model(tmp_path / "in")


@pytest.fixture
def lines(tmp_path):
    """Few, so that calibrating is quick, but enough to hold some out."""
    words = TEXT.split()
    (tmp_path / "lines.txt").write_text("\n".join(" ".join(words[at : at + 12]) for at in range(24)))
    return tmp_path / "lines.txt"


@pytest.mark.parametrize("name", MODELS)
def test_the_vectors_are_those_of_sentence_transformers(name, converted):
    assert errors(graphopt.embed(converted(name), TEXTS), np.load(EXPECTED)[name]).max() < 1e-4
    assert not avoidable(converted(name))


@pytest.mark.parametrize("name", ["newest", "mpnet", "qwen3"])
def test_they_hold_in_float16_on_arm(name, converted):
    vectors = graphopt.embed(converted(name), TEXTS, python=launcher("a76"), precision="low")
    assert 1e-4 < errors(vectors, np.load(EXPECTED)[name]).max() < 0.02


@pytest.mark.parametrize("name", ["newest", "qwen3"])
def test_they_hold_on_the_oldest_engine(name, converted, tmp_path):
    python = launcher("mnn-3.5.0")
    graphopt.convert(converted(name).with_name("in"), tmp_path / "out", fp32=True, plain=True, min_runtime="3.5.0")
    vectors = graphopt.embed(on_one_thread(tmp_path / "out"), TEXTS, python=python)
    assert errors(vectors, np.load(EXPECTED)[name]).max() < 1e-4


def test_an_embedder_takes_a_prompt_for_each_call(converted):
    expected = np.load(EXPECTED)
    with graphopt.Embedder(converted("qwen3")) as embedder:
        assert errors(embedder.embed(iter(TEXTS), "query"), expected["qwen3_query"]).max() < 1e-4
        np.testing.assert_allclose(embedder.embed(TEXTS[1]), expected["qwen3"][1], atol=1e-4)
        assert embedder.embed([]).shape == (0, 64)
        for arguments, said in [(["a", "passage"], "only 'query'"), ([[b"a"]], "string"), (["a\0b"], "zero byte")]:
            with pytest.raises(graphopt.OptionError, match=said):
                embedder.embed(*arguments)
    with pytest.raises(graphopt.RunError, match="closed"):
        embedder.embed("a")


@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_a_whole_book_gives_the_vector_of_its_start(name, converted):
    """Were it all tokenized, the engine's mask would take 40 GB."""
    assert errors(graphopt.embed(converted(name), [TEXT * 2000]), np.load(EXPECTED)[name][-1:]) < 1e-4


def test_a_prompt_that_pooling_would_miscount_cannot_be_chosen(converted):
    with pytest.raises(graphopt.OptionError, match="no prompt 'document'"):
        graphopt.embed(converted("newest"), "a", prompt_name="document")


def test_the_command_calibrates_measures_and_verifies(lines, tmp_path, cli):
    model = make_embedding_model(tmp_path / "in", "qwen3")
    said = cli("convert", model, "-o", tmp_path / "out", "--calibration", lines, "--verify").stdout
    assert "as int8" in said and "8 held-out sentences" in said and "at worst" in said and "Verified" in said
    assert "float16" not in said.partition("Note")[2]  # its mask is no overflow
    assert errors(graphopt.embed(on_one_thread(tmp_path / "out"), TEXTS), np.load(EXPECTED)["qwen3"]).max() < 0.045
    assert not faults(tmp_path / "out")


def test_a_model_that_8_bits_would_harm_gets_float16(lines, tmp_path):
    """One huge channel that a gain of 0 hides makes the table's rounding coarse for the others."""
    files = MODELS["bert"]()
    weights = files["model.safetensors"]
    weights["embeddings.word_embeddings.weight"][:, 0] = 30
    weights["embeddings.position_embeddings.weight"][:, 0] = -30
    write_files(tmp_path / "in", files)
    report = graphopt.convert(tmp_path / "in", tmp_path / "out", calibration=lines).quantize
    assert set(report.bytes_after) == {"float16"} and "at 8 bits its worst cosine" in report.notes[0]
    assert report.embedding.worst_cosine > 0.9999


def test_a_limit_on_the_error_is_met(model, lines, tmp_path):
    report = graphopt.convert(model, tmp_path / "out", max_error=0.02, calibration=lines).quantize
    assert report.output_error <= 0.02 and "int4" in report.bytes_after
    assert {layer.name: layer.encoding_after for layer in report.layers}["/embeddings/positions"] == "float16"


def test_a_limit_on_the_size_is_for_the_whole_folder(model, lines, converted, tmp_path):
    size = (converted("bert") / "tokenizer.mtok").stat().st_size + 150_000
    graphopt.convert(model, tmp_path / "out", max_size=size, calibration=lines)
    assert 0.95 * size < size_of(tmp_path / "out") <= size


def test_a_folder_can_be_rewritten_and_compared(converted, tmp_path):
    original, small = converted("bert"), tmp_path / "small"
    graphopt.quantize(original, small, bits=3, plain=True)
    graphopt.inline(small, tmp_path / "inline")
    graphopt.externalize(tmp_path / "inline", tmp_path / "again")
    assert graphopt.verify(small, tmp_path / "again", graphopt.Verify(tolerance=1e-6)).ok
    report = graphopt.verify(original.with_name("in"), small)
    assert not report.ok and report.tolerance == 0.045 and "the text" in report.worst_sample
    assert graphopt.inspect(small).outputs == ["sentence_embeddings"]


def test_converting_again_keeps_no_setting_that_was_not_measured(converted, tmp_path):
    shutil.copytree(converted("bert"), tmp_path / "out")
    edit_json(tmp_path / "out" / "config.json", memory="low")
    report = graphopt.convert(converted("bert").with_name("in"), tmp_path / "out", plain=True)
    config = json.loads((tmp_path / "out" / "config.json").read_bytes())
    assert (config["memory"], config["thread_num"]) == ("high", 1)
    assert any("not kept" in note and "memory" in note for note in report.notes)


def test_check_finds_a_decoder_whose_mask_is_not_causal(converted, tmp_path):
    shutil.copytree(converted("qwen3"), tmp_path / "out")
    edit_json(tmp_path / "out" / "llm_config.json", attention_mask=None)
    assert "not causal" in faults(tmp_path / "out")[0].message


@pytest.mark.parametrize(
    ("file", "changes", "said"),
    [
        ("config.json", {"model_type": "modernbert"}, "embedding model of the type 'modernbert'"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "code of its own"),
        ("config.json", {"position_embedding_type": "alibi"}, "alibi"),
        ("config.json", {"num_hidden_layers": 1}, "holds the tensor 'encoder.layer.1"),
        ("1_Pooling/config.json", {"pooling_mode": "attention"}, "'attention'"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
        ("sentence_bert_config.json", {"max_seq_length": 2}, "no room"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncation_side"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "not among its `prompts`"),
        ("modules.json", [{"path": "", "type": "sentence_transformers.models.Router"}], "its modules are Router"),
        ("modules.json", [{"path": "../other", "type": "sentence_transformers.models.Transformer"}], "inside"),
        ("modules.json", None, "modules.json that sentence-transformers saves"),
    ],
)
def test_what_would_give_another_vector_is_refused(file, changes, said, model, tmp_path):
    if changes is None:
        (model / file).unlink()
    elif isinstance(changes, dict) and (model / file).exists():
        edit_json(model / file, **changes)
    else:
        write_files(model, {file: changes})
    with pytest.raises((graphopt.UnsupportedError, graphopt.FormatError), match=said):
        graphopt.convert(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [{"int8": True}, {"embedding_bits": 8, "bits": 8}, {"calibration": "self"}])
def test_an_option_that_does_not_apply_is_refused(options, converted, tmp_path):
    with pytest.raises(graphopt.OptionError, match="embedding model"):
        graphopt.quantize(converted("bert"), tmp_path / "out", **options)


def test_a_checkpoint_gives_no_vectors(model):
    with pytest.raises(graphopt.OptionError, match="graphopt convert"):
        graphopt.embed(model, "a")


def test_all_minilm_keeps_its_vectors_at_under_a_third_of_its_size(tmp_path):
    names = "modules.json", "config.json", "sentence_bert_config.json", "1_Pooling/config.json", "tokenizer_config.json"
    for name in (*names, "tokenizer.json", "model.safetensors"):
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(download("sentence-transformers/all-MiniLM-L6-v2", name), tmp_path / "in" / name)
    reference = onnxruntime.InferenceSession(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(str(tmp_path / "in" / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(
        json.loads((tmp_path / "in" / "sentence_bert_config.json").read_bytes())["max_seq_length"]
    )

    def original(text):
        ids = np.array([tokenizer.encode(text).ids])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = reference.run(None, inputs)[0][0].mean(0)
        return mean / np.linalg.norm(mean)

    graphopt.convert(tmp_path / "in", tmp_path / "out")
    texts = [*TEXTS, TEXT * 9, *(Path(__file__).parents[2] / "LICENSE").read_text().split("\n\n")[:12]]
    cosines = (graphopt.embed(on_one_thread(tmp_path / "out"), texts) * list(map(original, texts))).sum(1)
    assert cosines.min() >= 0.999
    assert size_of(tmp_path / "out") < 0.3 * (tmp_path / "in" / "model.safetensors").stat().st_size
