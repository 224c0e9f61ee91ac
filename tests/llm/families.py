"""A tiny checkpoint of each family, with seeded random weights that make each of its features matter.

`python -m tests.llm.families` stores the names and shapes of the tensors that transformers saves for each, and the
logits that it computes. Only that needs torch.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from tests.llm.checkpoints import SIZES, VOCABULARY, write_checkpoint

STORED = Path(__file__).resolve().parents[2] / "fixtures" / "family_logits.npz"
IDS = np.random.RandomState(2).randint(0, VOCABULARY, 150).tolist()
# The ends of the calls: a prompt, a reply, and two more turns. MNN attends to 64 keys at a time, so by the end a
# window hides whole runs of them.
CALLS = [30, 31, 32, 33, 140, 141, 142, 148, 149, 150]
ROWS = [0, 1, 11, 12, 29, 30, 31, 32, 33, 139, 140, 141, 142, 149]  # of the logits, that are stored
COLUMNS = slice(0, 96)
QUIET_EPSILON = 1e-7
SWITCH = 24  # the original length of the longrope scalings

_FULL, _SLIDING = "full_attention", "sliding_attention"
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_GEMMA = SIZES | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "head_dim": 32,
    "query_pre_attn_scalar": 20,
    "sliding_window": 12,
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_QWEN = SIZES | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", _FULL, "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True},
}
_LFM = SIZES | {
    "model_type": "lfm2",
    "num_hidden_layers": 3,
    "full_attn_idxs": [1],
    "block_ff_dim": 270,
    "block_multiple_of": 64,
    "norm_eps": 0.01,
}
_PHI = SIZES | {"model_type": "phi3", "pad_token_id": 0}
_MISTRAL = SIZES | {"model_type": "mistral", "sliding_window": None, "head_dim": 32}
_EYE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


def _longrope(waves):
    short, long = np.linspace(1, 1.3, waves).tolist(), np.geomspace(1.1, 20, waves).tolist()
    scaling = {"type": "longrope", "short_factor": short, "long_factor": long}
    return {"original_max_position_embeddings": SWITCH, "rope_scaling": scaling}


CONFIGS = {
    "gemma3": _GEMMA,
    "qwen3.5": _QWEN,
    "lfm2": _LFM,
    "phi3": _PHI | {"sliding_window": 12, "num_key_value_heads": 4},
    "phi3.5": _PHI | _longrope(8) | {"sliding_window": 262144},
    "phi4-mini": _PHI | _longrope(6) | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True},
    "mistral": _MISTRAL,
    "mistral with a window": _MISTRAL | {"sliding_window": 12},
    "ministral": _MISTRAL | {"sliding_window": 12, "layer_types": [_FULL, _SLIDING]},
    "qwen2 with a window": SIZES
    | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    "yarn": SIZES | {"model_type": "qwen3", "head_dim": 32, "rope_scaling": _YARN},
    "yarn with all its keys": SIZES
    | {
        "model_type": "llama",
        "rope_parameters": _YARN
        | {"beta_fast": 8, "beta_slow": 2, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False},
    },
    "multimodal gemma3": {"model_type": "gemma3", "text_config": _GEMMA, "vision_config": _EYE},
    "multimodal qwen3.5": {
        "model_type": "qwen3_5",
        "text_config": _QWEN,
        "tie_word_embeddings": True,
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 8}
        | {"num_position_embeddings": 4, "patch_size": 2},
    },
    "multimodal mistral": {
        "model_type": "mistral3",
        "text_config": _MISTRAL,
        "tie_word_embeddings": False,
        "vision_config": _EYE | {"model_type": "pixtral", "head_dim": 16},
    },
    "multimodal lfm2": {"model_type": "lfm2_vl", "text_config": _LFM, "vision_config": _EYE}
    | {"projector_hidden_size": 16},
}


def _values(name, shape, model_type, random):
    """Bfloat16 holds them exactly."""
    steps = random.randint(-100, 101, shape)
    if name.endswith("A_log"):  # from a long memory to a short one
        return np.linspace(-4, 0.5, *shape)
    if name.endswith("dt_bias") or (len(shape) == 3 and "conv" in name):
        return steps / 128
    if "norm" not in name:
        return steps / 512
    is_offset = model_type.startswith(("gemma3", "qwen3_5")) and "linear_attn" not in name
    return steps // 4 / 64 + (0 if is_offset else 1)


def weights_of(name, shapes=None):
    shapes, random = shapes or json.loads(np.load(STORED)["shapes"].item())[name], np.random.RandomState(1)
    kind = CONFIGS[name]["model_type"]
    return {key: _values(key, shape, kind, random).astype(np.float32) for key, shape in sorted(shapes.items())}


def loud_gemma(shapes=None):
    """Its stream is far beyond float16's range, as a trained Gemma's is, and so are the cubes in its GELU."""
    weights = weights_of("gemma3", shapes)
    for name, values in weights.items():
        if name.endswith(("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")):
            weights[name] = (values + 1) * 20_000
        if name.endswith("gate_proj.weight"):
            weights[name] = values * 32
    return weights


def quiet_gemma(shapes=None):
    """The products in its MLPs are tiny, as a trained Gemma's are for the first token."""
    weights = weights_of("gemma3", shapes)
    return {name: values / 4096 if "up_proj" in name else values for name, values in weights.items()}


def make_family(folder, name, weights=None, dtype="float32", **changes):
    """The `changes` go into config.json, and do not alter the weights."""
    return write_checkpoint(folder, CONFIGS[name] | changes, weights or weights_of(name), dtype=dtype)


def expected(name):
    return np.load(STORED)[name]


def _store_what_transformers_gives(scratch):
    import torch
    from safetensors.torch import load_file
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    def kind_of(name):
        return AutoModelForImageTextToText if "text_config" in CONFIGS[name] else AutoModelForCausalLM

    def loaded(name, weights, **changes):
        folder = make_family(Path(tempfile.mkdtemp(dir=scratch), "in"), name, weights, **changes)
        model, faults = kind_of(name).from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
        assert not any(faults.values()), faults
        return model

    def logits(model, ids=IDS):
        return model(input_ids=torch.tensor([ids])).logits[0, :, COLUMNS].detach().numpy()

    shapes, stored = {}, {}
    for name, config in CONFIGS.items():
        (folder := scratch / name).mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        kind_of(name).from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
        shapes[name] = {key: list(x.shape) for key, x in load_file(folder / "model.safetensors").items()}
        model = loaded(name, weights := weights_of(name, shapes[name]))
        stored[name] = logits(model)[ROWS]
        if name == "phi4-mini":
            unchanging = config["rope_scaling"] | {"long_factor": config["rope_scaling"]["short_factor"]}
            stored[f"{name}, never switching"] = logits(
                loaded(name, weights, rope_scaling=unchanging), IDS[: SWITCH + 1]
            )
            stored[f"{name}, short"] = logits(model, IDS[:SWITCH])
            stored[f"{name}, just long"] = logits(model, IDS[: SWITCH + 1])
    stored["loud gemma3"] = logits(loaded("gemma3", loud_gemma(shapes["gemma3"])))[ROWS]
    stored["quiet gemma3"] = logits(loaded("gemma3", quiet_gemma(shapes["gemma3"]), rms_norm_eps=QUIET_EPSILON))[ROWS]
    np.savez_compressed(STORED, shapes=json.dumps(shapes).encode(), **stored)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        _store_what_transformers_gives(Path(temporary))
