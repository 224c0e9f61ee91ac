"""LoRA adapters of seeded random weights, for the tiny checkpoints.

`python -m tests.llm.adapters` has PEFT make each one, and stores its configuration, the names and shapes of its
tensors, and what PEFT computes with it. Only that needs torch and peft.
"""

import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
from safetensors import numpy as safetensors

from tests.llm.checkpoints import IDS, VOCABULARY, make_checkpoint

EXPECTED = Path(__file__).resolve().parents[2] / "fixtures" / "lora_logits.npz"
ROWS = [1, 69]
_BOTH = ["embed_tokens", "lm_head"]
# The checkpoint, and the arguments of LoraConfig. The `llama` and `qwen3` checkpoints tie their heads.
CASES = {
    "plain": ("llama", {"target_modules": "all-linear", "fan_in_fan_out": True}),
    "patterns": (
        "qwen2",
        {
            "target_modules": ["q_proj", "down_proj", "lm_head"],
            "use_rslora": True,
            "rank_pattern": {"^model.layers.0.self_attn.q_proj": 2, "proj": 7, "q_proj": 6},
            "alpha_pattern": {r"1\.mlp\..*": 3},
        },
    ),
    "one block": ("llama", {"target_modules": ["v_proj"], "layers_to_transform": 0}),
    "dora": ("qwen2", {"target_modules": ["v_proj", "up_proj"], "use_dora": True}),
    "biases": ("biased", {"target_modules": ["v_proj", "o_proj"], "bias": "all", "lora_bias": True}),
    "tied table": ("llama", {"target_modules": ["embed_tokens"]}),
    "tied head": ("qwen3", {"target_modules": ["lm_head", "k_proj"]}),
    "kept tied": ("llama", {"target_modules": _BOTH, "ensure_weight_tying": True}),
    "saved table": ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "input_layernorm"]}),
    "saved tied": ("llama", {"target_modules": ["v_proj"], "modules_to_save": _BOTH, "ensure_weight_tying": True}),
    "more tokens": ("llama", {"target_modules": ["v_proj"]}),
    "more tokens, saved head": ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
}


def _values(name, shape):
    """Tensors that PEFT ties get the same values."""
    name = name.replace("lm_head.", "model.embed_tokens.")
    for wrapper in ("base_layer.", "original_module."):
        name = name.replace(wrapper, "")
    values = np.random.RandomState(zlib.crc32(name.encode())).randint(-100, 101, shape) / 512
    return (values + ("norm" in name or "magnitude" in name)).astype(np.float32)


def _write(folder, case, config, shapes):
    folder.mkdir(exist_ok=True)
    tensors = {name: _values(name, shape) for name, shape in shapes.items()}
    table, head = "base_model.model.model.embed_tokens", "base_model.model.lm_head"
    if case == "kept tied":
        for own, other in ("AB", "BA"):
            tensors[f"{head}.lora_{own}.weight"] = tensors[f"{table}.lora_embedding_{other}"].T.copy()
    if case == "more tokens, saved head":
        for name in tensors.keys() & {f"{head}.weight", f"{head}.modules_to_save.weight"}:
            tensors[name] = _values("trained", shapes[name])
    safetensors.save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def make_adapter(folder, case="plain"):
    return _write(folder, case, *json.loads(np.load(EXPECTED)["adapters"].item())[case])


def _store_what_peft_computes(scratch):
    import torch
    from peft import LoraConfig, PeftModel, get_peft_model
    from transformers import AutoModelForCausalLM

    logits, adapters = {}, {}
    for case, (family, settings) in CASES.items():
        checkpoint, adapter = make_checkpoint(scratch / case, family), scratch / f"{case} adapter"
        bases = [AutoModelForCausalLM.from_pretrained(checkpoint) for _ in range(2)]
        for base in bases if "more tokens" in case else ():
            base.resize_token_embeddings(VOCABULARY + 4)
        config = LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **settings)
        get_peft_model(bases[0], config).save_pretrained(adapter)
        saved = json.loads((adapter / "adapter_config.json").read_text()) | {"base_model_name_or_path": "tiny/base"}
        tensors = safetensors.load_file(adapter / "adapter_model.safetensors")
        adapters[case] = saved, {name: tensor.shape for name, tensor in tensors.items()}
        model = PeftModel.from_pretrained(bases[1], _write(adapter, case, *adapters[case]))
        logits[case] = model(torch.tensor([IDS])).logits[0, ROWS].detach().numpy()
    np.savez_compressed(EXPECTED, adapters=json.dumps(adapters), **logits)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        _store_what_peft_computes(Path(folder))
