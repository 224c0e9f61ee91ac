"""Each family on MNN's engine, against what transformers computes."""

import numpy as np
import pytest

import graphopt
from tests.llm.families import (
    CALLS,
    COLUMNS,
    CONFIGS,
    IDS,
    QUIET_EPSILON,
    ROWS,
    SWITCH,
    expected,
    loud_gemma,
    make_family,
    quiet_gemma,
)
from tests.support.devices import avoidable, faults, launcher
from tests.support.llm import edit_json, engine_of

CLOSE = 0.003  # of the worst row; MNN approximates its exponentials


@pytest.fixture(autouse=True)
def without_trying_the_tokenizer(monkeypatch):
    """All have the same one, which other tests try."""
    monkeypatch.setattr("graphopt.frontends.huggingface.agreement.refuse_disagreement", lambda tokenizer: None)


def logits_in_calls(engine, ends):
    """A new text, in calls that end at these tokens."""
    spans = zip([0, *ends], ends, strict=False)
    return np.concatenate([engine._ask("forward", ids=IDS[a:b], resets=a == 0)[:, COLUMNS] for a, b in spans])


def worst_error(found, wanted):
    return (np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max()


def error_of(folder, name, **target):
    with engine_of(folder, **target) as engine:
        logits_in_calls(engine, [CALLS[0]])  # whose state must not reach the next text
        return worst_error(logits_in_calls(engine, CALLS)[ROWS], expected(name))


def converted(tmp_path, name, weights=None, **options):
    graphopt.convert(make_family(tmp_path / "in", name, weights), tmp_path / "out", **options)
    return tmp_path / "out"


@pytest.mark.parametrize("name", CONFIGS)
def test_each_family_computes_what_transformers_does(name, tmp_path):
    report = graphopt.convert(make_family(tmp_path / "in", name, dtype="bfloat16"), tmp_path / "out", fp16=True)
    assert error_of(tmp_path / "out", name) < CLOSE
    assert not faults(tmp_path / "out")
    assert any("only its text model" in note for note in report.notes) == name.startswith("multimodal")


@pytest.mark.parametrize("name", ["loud gemma3", "qwen3.5", "lfm2", "phi4-mini"])
def test_in_float16_on_arm(name, tmp_path):
    weights = loud_gemma() if name.startswith("loud") else None
    folder = converted(tmp_path, name.removeprefix("loud "), weights, fp16=True)
    assert error_of(folder, name, python=launcher("a76"), precision="low") < 0.03


def test_tiny_products_survive_the_8_bit_activations_of_arm(tmp_path):
    checkpoint = make_family(tmp_path / "in", "gemma3", quiet_gemma(), rms_norm_eps=QUIET_EPSILON)
    graphopt.convert(checkpoint, tmp_path / "out", bits=8, plain=True)
    assert error_of(tmp_path / "out", "quiet gemma3", python=launcher("a76"), precision="low", low_memory=True) < 0.1


@pytest.mark.parametrize(
    ("name", "min_runtime", "runtime"),
    [("gemma3", "3.5.0", "mnn-3.5.0"), ("phi4-mini", "3.5.0", "mnn-3.5.0"), ("qwen3.5", "3.6.0", None)],
)
def test_without_the_fused_ops(name, min_runtime, runtime, tmp_path):
    folder = converted(tmp_path, name, fp16=True, min_runtime=min_runtime)
    assert error_of(folder, name, python=runtime and launcher(runtime)) < CLOSE


def test_a_release_that_keeps_the_last_chats_state_is_refused(tmp_path):
    with pytest.raises(graphopt.UnsupportedError, match=r"LinearAttention.*3\.6\.0|3\.6\.0.*LinearAttention"):
        converted(tmp_path, "lfm2", fp16=True, min_runtime="3.5.0")


def test_longrope_changes_its_factors_past_the_original_length(tmp_path):
    name = "phi4-mini"
    with engine_of(converted(tmp_path, name, fp16=True)) as engine:
        assert worst_error(logits_in_calls(engine, [SWITCH - 1, SWITCH]), expected(f"{name}, short")) < CLOSE
        assert worst_error(logits_in_calls(engine, [SWITCH + 1]), expected(f"{name}, just long")) < CLOSE
        # The first token past the switch meets the cached keys at the angles that they were made for.
        crossed = logits_in_calls(engine, [SWITCH, SWITCH + 1])
        assert worst_error(crossed, expected(f"{name}, never switching")) < CLOSE


def test_a_window_is_a_hazard_on_some_gpus(tmp_path):
    report = graphopt.convert(make_family(tmp_path / "in", "phi3"), folder := tmp_path / "out", fp16=True)
    assert any("past 12 tokens" in note for note in report.notes)
    assert any("sliding window" in finding.message for finding in avoidable(folder))
    edit_json(folder / "config.json", backend_type="opencl")
    assert any("sliding window" in finding.message for finding in faults(folder))


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_the_other_commands_keep_a_folder_right(name, text, tmp_path):
    folder = converted(tmp_path, name, fp32=True)
    graphopt.quantize(folder, small := tmp_path / "small", bits=8, calibration=text)
    graphopt.inline(small)
    graphopt.externalize(small)
    assert error_of(small, name) < 0.1  # plain rounding costs their worst row up to 0.05, and a fault about 1
    assert graphopt.inspect(small).min_runtime == "3.6.1"
    assert graphopt.verify(tmp_path / "in", small, graphopt.Verify(inputs=text, tolerance=0.001)).ok


def test_custom_code_is_no_reason_to_refuse_a_known_family(tmp_path):
    checkpoint = make_family(tmp_path / "in", "phi3.5", auto_map={"AutoConfig": "configuration_phi3.Phi3Config"})
    assert any("own code" in note for note in graphopt.convert(checkpoint, tmp_path / "out", fp16=True).notes)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("mistral", {"model_type": "mixtral", "num_local_experts": 8}, "mixtral.*mixture of experts"),
        ("multimodal qwen3.5", {"text_config": {"num_experts": 4}}, "mixture of experts"),
        ("mistral", {"model_type": "siglip_vision_model", "image_size": 224}, "vision model"),
        ("multimodal gemma3", {"model_type": "paligemma"}, "vision model.*paligemma"),
        ("multimodal gemma3", {"architectures": ["ShieldGemma2ForImageClassification"]}, "ShieldGemma2"),
        ("multimodal gemma3", {"quantization_config": {"quant_method": "awq"}}, "already quantized by awq"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3", {"sliding_window": None}, "sliding_window"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("qwen3.5", {"layer_types": ["full_attention", "mamba", "full_attention"]}, "mamba"),
        ("qwen3.5", {"layer_types": ["full_attention"]}, "layer_types"),
        ("mistral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("yarn", {"rope_scaling": {"type": "yarn", "factor": 2, "llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("phi3.5", {"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor"),
    ],
)
def test_what_we_do_not_compute_is_refused_by_name(name, changes, named, tmp_path):
    with pytest.raises(graphopt.GraphoptError, match=named):
        graphopt.convert(make_family(tmp_path / "in", name, **changes), tmp_path / "out", fp16=True)
