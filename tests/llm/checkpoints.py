"""Tiny checkpoints of seeded random weights.

`python -m tests.llm.checkpoints` stores what transformers computes with them. Only that needs torch.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors import numpy as safetensors
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

EXPECTED = Path(__file__).resolve().parents[2] / "fixtures" / "decoder_logits.npz"
VOCABULARY = 448
IDS = np.random.RandomState(0).randint(0, VOCABULARY, 70).tolist()
ROWS = [0, 1, 17, 63, 64, 69]  # of the logits, that are stored
TEXT = (
    "The ferry leaves the harbour at 7:45, and it's back by noon. Tickets cost 12 coins; children ride free.\n\n"
    "When the wind is strong, the captain waits. She has crossed the strait more than 3000 times, and knows the tides. "
)
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|start|>' + message['role'] + '\n' + message['content'] | trim + eos_token + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "eos_token_id": 1,
}
_SLOWED = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
CONFIGS = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True},
    "llama3": {"model_type": "llama", "tie_word_embeddings": False, "rope_scaling": {"rope_type": "llama3", **_SLOWED}},
    "biased": {
        "model_type": "llama",
        "tie_word_embeddings": False,
        "attention_bias": True,
        "mlp_bias": True,
        "num_key_value_heads": 4,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": False},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True, "head_dim": 32},
}
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPECIAL = ["<|begin|>", "<|end|>", "<|start|>"]


def _shapes(config):
    hidden, inner, kind = config["hidden_size"], config["intermediate_size"], config["model_type"]
    size = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    layers = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    biased = list(layers)[: 7 if config.get("mlp_bias") else 3 if kind == "qwen2" else 0]
    block = {f"{name}.weight": shape for name, shape in layers.items()}
    block |= {f"{name}.bias": layers[name][:1] for name in biased}
    block |= {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    block |= {"self_attn.q_norm.weight": (size,), "self_attn.k_norm.weight": (size,)} if kind == "qwen3" else {}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head.weight": (config["vocab_size"], hidden)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in block.items()}
    return shapes


def _weights(config):
    """Float16 and bfloat16 hold them exactly."""
    random, weights = np.random.RandomState(1), {}
    for name, shape in _shapes(config).items():
        steps = random.randint(-100, 101, shape)
        weights[name] = (1 + steps // 4 / 64 if "norm" in name else steps / 512).astype(np.float32)
    return weights


def _store(path, weights, dtype):
    if dtype != "bfloat16":
        safetensors.save_file({name: values.astype(dtype) for name, values in weights.items()}, path)
        return
    data = safetensors.save({name: (values.view("uint32") >> 16).astype("uint16") for name, values in weights.items()})
    size = int.from_bytes(data[:8], "little")
    header = data[8 : 8 + size].replace(b'"U16"', b'"BF16"')
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[8 + size :])


def make_tokenizer(style):
    """In the manner of that family's own. The `biased` one is in Llama 2's."""
    if style == "biased":
        return _sentencepiece_tokenizer()
    tokenizer, bytewise = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(False, use_regex=style == "llama")
    words = pre_tokenizers.Split(Regex(_WORDS % ("{1,3}" if style == "llama3" else "")), "isolated")
    first = pre_tokenizers.Digits(individual_digits=True) if style == "llama" else words
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([first, bytewise]), decoders.ByteLevel()
    if style.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_tokens(["<think>"])
    if style == "llama3":
        tokenizer.post_processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", 0)])
    return tokenizer


def _sentencepiece_tokenizer():
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    first = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer.train_from_iterator(
        TEXT.split(), trainers.BpeTrainer(vocab_size=400, special_tokens=first, show_progress=False)
    )
    stored = json.loads(tokenizer.to_str())
    stored["added_tokens"] = stored["added_tokens"][: len(_SPECIAL)]  # the bytes are ordinary entries
    return Tokenizer.from_str(json.dumps(stored))


def make_checkpoint(folder, name="llama", dtype="float32", shards=1, **changes):
    """The `changes` go into config.json, and do not alter the weights."""
    config = SIZES | CONFIGS[name]
    return write_checkpoint(folder, config | changes, _weights(config), name, dtype, shards)


def write_checkpoint(folder, config, weights, tokenizer_style="llama", dtype="float32", shards=1):
    folder.mkdir()
    files = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": [1, 2]},
        "tokenizer_config.json": {"bos_token": "<|begin|>", "eos_token": "<|end|>", "chat_template": TEMPLATE},
    }
    places = {key: f"model{number % shards or ''}.safetensors" for number, key in enumerate(weights)}
    if shards > 1:
        places = {key: f"part-{place}" for key, place in places.items()}
        files["model.safetensors.index.json"] = {"weight_map": places}
    for file in set(places.values()):
        _store(folder / file, {key: weights[key] for key in weights if places[key] == file}, dtype)
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    make_tokenizer(tokenizer_style).save(str(folder / "tokenizer.json"))
    return folder


if __name__ == "__main__":
    import torch
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        loaded = {
            name: AutoModelForCausalLM.from_pretrained(make_checkpoint(Path(scratch, name), name)) for name in CONFIGS
        }
        np.savez(
            EXPECTED, **{name: model(torch.tensor([IDS])).logits[0, ROWS].numpy() for name, model in loaded.items()}
        )
