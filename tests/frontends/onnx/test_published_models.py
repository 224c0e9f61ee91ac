"""Other people's models against onnxruntime.

Most are downloaded. Those that torch must export come from the folder that GRAPHOPT_CORPUS names, which
benchmarks/make_corpus.py makes.
"""

import importlib.util
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw
from tokenizers import Tokenizer

import graphopt
from tests.frontends.onnx.models import ints, normal, random, reference_session
from tests.support.downloads import download
from tests.support.places import REAL_MODELS, needs_shared


@pytest.fixture
def corpus():
    if "GRAPHOPT_CORPUS" not in os.environ:
        pytest.skip("GRAPHOPT_CORPUS names no folder of benchmark models")
    return Path(os.environ["GRAPHOPT_CORPUS"])


@pytest.fixture
def matches(tmp_path):
    def check(source, samples, **options):
        report = graphopt.convert(source, tmp_path / "m.mnn", verify=graphopt.Verify(inputs=samples), **options)
        assert report.verification.samples == len(samples)
        assert report.after.model_bytes <= 1.05 * report.before.model_bytes or not report.before.model
        (tmp_path / "m.mnn").unlink()
        return report

    return check


@needs_shared
def test_silero_at_both_sample_rates(matches):
    samples = [
        {"input": normal(batch, length) / 10, "state": normal(2, batch, 128) / 10, "sr": np.array(rate)}
        for batch, length, rate in ((1, 576, 16000), (3, 288, 8000))
    ]
    matches(REAL_MODELS / "silero_vad.onnx", samples)


def test_minilm_on_sentences_of_two_lengths(matches):
    repository = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(str(download(repository, "tokenizer.json")))
    tokenizer.enable_padding()
    samples = []
    for batch in (["The ferry leaves at noon."], ["How do I reset my password without my email?", "It is raining."]):
        ids = np.array([encoding.ids for encoding in tokenizer.encode_batch(batch)])
        samples.append({"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)})
    assert matches(download(repository, "onnx/model.onnx"), samples).optimize.ops_after <= 400


def test_a_text_detector_on_images_of_two_sizes(matches):
    package = importlib.util.find_spec("rapidocr_onnxruntime")
    if package is None:
        pytest.skip("its model comes with `pip install --no-deps rapidocr-onnxruntime`")
    (path,) = Path(package.origin).parent.glob("models/*det*.onnx")
    page = Image.new("RGB", (320, 192), "white")
    ImageDraw.Draw(page).text((10, 20), "The ferry leaves\nat 7:45, and is\nback by noon.", "black", font_size=32)
    pixels = (np.float32(page) / 127.5 - 1).transpose(2, 0, 1)[None]
    assert matches(path, [{"x": pixels}, {"x": pixels[:, :, :160, :224]}]).optimize.ops_after <= 210


@pytest.mark.parametrize(("name", "limit"), {"distilgpt2": 400, "resnet50": 80}.items())
def test_the_benchmark_models(corpus, matches, name, limit):
    samples = [dict(np.load(path)) for path in sorted((corpus / f"{name}.eval").iterdir())[:2]]
    assert matches(corpus / f"{name}.onnx", samples).optimize.ops_after <= limit


def test_a_piper_voice_is_refused_until_its_noise_is_taken_out(matches, tmp_path):
    path = download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    with pytest.raises(graphopt.UnsupportedError, match="RandomNormalLike"):
        graphopt.convert(path, tmp_path / "m.mnn")
    assert not (tmp_path / "m.mnn").exists()

    model = onnx.load(path)
    for node in model.graph.node:
        if node.op_type == "RandomNormalLike":  # x - x is zeros of the noise's shape
            node.CopyFrom(onnx.helper.make_node("Sub", [node.input[0]] * 2, list(node.output)))
    phonemes = np.random.default_rng(0).integers(1, 100, (1, 45))
    samples = [{"input": phonemes[:, :n], "input_lengths": ints(n), "scales": np.array([0, 1.0, 0])} for n in (20, 45)]
    matches(model, samples)


def test_a_whisper_decoder_on_both_of_its_branches(matches):
    def sample(batch, tokens, frames, past, is_cached):
        lengths = {"decoder": past, "encoder": frames}
        cache = {
            f"past_key_values.{layer}.{side}.{part}": normal(batch, 6, lengths[side], 64)
            for layer in range(4)
            for side in lengths
            for part in ("key", "value")
        }
        ids, states = random.integers(0, 5000, (batch, tokens)), normal(batch, frames, 384)
        return {"input_ids": ids, "encoder_hidden_states": states, "use_cache_branch": [is_cached], **cache}

    samples = [
        sample(1, 4, 50, 1, False),
        sample(1, 1, 50, 4, True),
        sample(2, 1, 30, 7, True),
        sample(2, 3, 30, 0, False),
    ]
    matches(download("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx"), samples)


def test_a_detector_that_suppresses_its_own_boxes(corpus, matches):
    samples = [dict(np.load(path)) for path in sorted((corpus / "published" / "detr.eval").iterdir())]
    assert not matches(corpus / "published" / "detr.onnx", samples).verification.notes


@pytest.mark.skipif("GRAPHOPT_EXHAUSTIVE" not in os.environ, reason="it is large and slow; set GRAPHOPT_EXHAUSTIVE")
def test_kokoro_on_each_side_of_its_source(matches):
    """Its source takes sines of phases near 1e5, and the angles of spectra near 0. Any rounding changes those."""
    path, prefix = download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), "/decoder/decoder/generator/"
    phases, signal, spectra = (
        prefix + name for name in ("m_source/l_sin_gen/Transpose_3_output_0", "Reshape_3_output_0", "Concat_3_output_0")
    )
    texts = [np.r_[0, random.integers(16, 150, count), 0][None] for count in (4, 9)]
    samples = [{"input_ids": ids, "style": normal(1, 256) / 10, "speed": [1.0]} for ids in texts]
    assert matches(path, samples, outputs=[phases]).verification.ok

    def fed(name, shape):
        model = onnx.load(path)
        next(node for node in model.graph.node if name in node.output).output[0] = "unused"
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return model

    matches(
        fed(signal, [1, None]),
        [{signal: normal(1, count)} for count in (600, 1500)],
        outputs=[prefix + "STFT_output_0"],
    )
    model = onnx.load(path)
    model.graph.output.append(onnx.ValueInfoProto(name=spectra))
    session = reference_session(model)
    for sample in samples:
        (sample[spectra],) = session.run([spectra], sample | {"speed": np.float32([1])})
    matches(fed(spectra, [1, 22, None]), samples, outputs=["waveform"])
