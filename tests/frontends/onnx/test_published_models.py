"""Other people's models against onnxruntime. benchmarks/make_corpus.py makes the folder that GRAPHOPT_CORPUS names."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphopt
from tests.frontends.onnx.models import ints, normal, random, reference_session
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


@pytest.mark.parametrize(
    ("name", "limit"), {"minilm": 400, "distilgpt2": 400, "ppocr_det": 210, "resnet50": 80}.items()
)
def test_the_benchmark_models(corpus, matches, name, limit):
    samples = [dict(np.load(path)) for path in sorted((corpus / f"{name}.eval").iterdir())[:2]]
    if name == "ppocr_det":
        samples.append({"x": samples[0]["x"][:, :, :160, :224]})
    assert matches(corpus / f"{name}.onnx", samples).optimize.ops_after <= limit


def test_a_piper_voice_without_noise(corpus, matches):
    phonemes = np.random.default_rng(0).integers(1, 100, (1, 45))
    samples = [{"input": phonemes[:, :n], "input_lengths": ints(n), "scales": np.array([0, 1.0, 0])} for n in (20, 45)]
    matches(corpus / "published" / "piper.onnx", samples)


def test_a_whisper_decoder_on_both_of_its_branches(corpus, matches):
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
    matches(corpus / "published" / "whisper_decoder.onnx", samples)


def test_a_detector_that_suppresses_its_own_boxes(corpus, matches):
    samples = [dict(np.load(path)) for path in sorted((corpus / "published" / "detr.eval").iterdir())]
    assert not matches(corpus / "published" / "detr.onnx", samples).verification.notes


def test_kokoro_on_each_side_of_its_source(corpus, matches):
    """Its source takes sines of phases near 1e5, and the angles of spectra near 0. Any rounding changes those."""
    path, prefix = corpus / "published" / "kokoro.onnx", "/decoder/decoder/generator/"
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
