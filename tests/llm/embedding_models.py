"""Tiny sentence-transformers folders of seeded random weights, in the layouts of its old and its new releases.

`python -m tests.llm.embedding_models` stores the vectors that sentence-transformers gives. Only that needs torch.
"""

import json
import re
import string
import tempfile
from pathlib import Path

import numpy as np
from safetensors import numpy as safetensors
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.llm.checkpoints import TEXT, VOCABULARY, make_checkpoint, make_tokenizer

EXPECTED = Path(__file__).resolve().parents[2] / "fixtures" / "sentence_vectors.npz"
TEXTS = ["", "The ferry leaves at 7:45.", "Naïve CAFÉ, 你好 … xyzzy!", TEXT * 4]  # the last is too long for each
HIDDEN, INNER, POSITIONS = 64, 128, 162
_SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
_WORDS = sorted(set(re.findall("[a-z]{2,}", TEXT.lower())))
_CHARACTERS = [*string.ascii_lowercase, *string.digits, *".,:;!?'", *"éïßøстамт你好कि"]
_BERT = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": POSITIONS,
    "pad_token_id": 1,
    "layer_norm_eps": 1e-5,
}
_DISTILBERT = {"dim": HIDDEN, "hidden_dim": INNER, "n_layers": 2, "n_heads": 4, "activation": "relu"}
# The names in a block: its start; query, key, value and output; a norm; up and down; a norm.
_BERT_NAMES = "encoder.layer attention.self.query attention.self.key attention.self.value attention.output.dense"
_AFTER = " intermediate.dense output.dense output.LayerNorm"
_NAMES = {
    "bert": f"{_BERT_NAMES} attention.output.LayerNorm{_AFTER}",
    "mpnet": f"encoder.layer {' '.join(f'attention.attn.{part}' for part in 'qkvo')} attention.LayerNorm{_AFTER}",
    "distilbert": "transformer.layer attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm "
    "ffn.lin1 ffn.lin2 output_layer_norm",
}


def word_list():
    characters = list(dict.fromkeys(_CHARACTERS))
    return [*_SPECIAL, *characters, *_WORDS, *(f"##{piece}" for piece in [*characters, "ing", "es"]), "The"]


def wordpiece(**normalizing):
    tokenizer = Tokenizer(models.WordPiece({word: at for at, word in enumerate(word_list())}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(**normalizing)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.add_special_tokens(_SPECIAL)
    return tokenizer


def unigram(splits_at_white_space=True):
    pieces = [*dict.fromkeys(_CHARACTERS), "\u2581", *(f"\u2581{word}" for word in _WORDS), "ing", "es", "00"]
    scores = -np.random.RandomState(2).randint(200, 900, len(pieces)) / 64
    tokenizer = Tokenizer(models.Unigram([*((token, 0) for token in _SPECIAL), *zip(pieces, scores, strict=True)], 3))
    first = [pre_tokenizers.WhitespaceSplit()] * splits_at_white_space
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*first, pre_tokenizers.Metaspace()])
    if not splits_at_white_space:  # as newer files have it
        spaces = [normalizers.Replace(each, " ") for each in "\n\t"]
        last = normalizers.Strip(left=False), normalizers.Replace(Regex(" {2,}"), "\u2581")
        tokenizer.normalizer = normalizers.Sequence([*spaces, *last])
    special = [("[CLS]", 0), ("[SEP]", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=special)
    tokenizer.add_special_tokens(_SPECIAL)
    return tokenizer


def _byte_level():
    stored = json.loads(make_tokenizer("llama").to_str())
    stored["added_tokens"][-1] |= {"normalized": False, "lstrip": True}  # as RoBERTa's mask is
    tokenizer = Tokenizer.from_str(json.dumps(stored))
    tokenizer.post_processor = processors.RobertaProcessing(("<|start|>", 2), ("<|begin|>", 0))
    return tokenizer


def _random(shapes, seed=1):
    random, weights = np.random.RandomState(seed), {}
    for name, shape in shapes.items():
        steps = random.randint(-100, 101, shape)
        is_gain = "norm" in name.lower() and name.endswith("weight")
        weights[name] = (1 + steps / 256 if is_gain else steps / (64 if "relative" in name else 512)).astype(np.float32)
    return weights


def _encoder_weights(kind):
    start, *attention, first_norm, up, down, last_norm = _NAMES.get(kind, _NAMES["bert"]).split()
    block = dict.fromkeys(attention, (HIDDEN, HIDDEN)) | {up: (INNER, HIDDEN), down: (HIDDEN, INNER)}
    block |= dict.fromkeys((first_norm, last_norm), (HIDDEN,))
    layers = {f"{start}.{number}.{name}": shape for number in range(2) for name, shape in block.items()}
    layers |= {"embeddings.LayerNorm": (HIDDEN,)} | ({} if kind == "distilbert" else {"pooler.dense": (HIDDEN, HIDDEN)})
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    tables = {"word": VOCABULARY, "position": POSITIONS} | (
        {} if kind in ("mpnet", "distilbert") else {"token_type": 2}
    )
    shapes |= {f"embeddings.{name}_embeddings.weight": (rows, HIDDEN) for name, rows in tables.items()}
    return _random(shapes | ({"encoder.relative_attention_bias.weight": (32, 4)} if kind == "mpnet" else {}))


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            safetensors.save_file(content, folder / name, {"format": "pt"})
        else:
            text = content.to_str() if isinstance(content, Tokenizer) else content
            (folder / name).write_text(text if isinstance(text, str) else json.dumps(text), "utf-8")


def _modules(*kinds, transformer="", package="sentence_transformers.models"):
    paths = [transformer, *(f"{number}_{kind}" for number, kind in enumerate(kinds, 1))]
    listed = enumerate(zip(["Transformer", *kinds], paths, strict=True))
    return [{"idx": at, "name": str(at), "path": path, "type": f"{package}.{kind}"} for at, (kind, path) in listed]


def _old_pooling(*modes):
    return {"word_embedding_dimension": HIDDEN, "pooling_mode_mean_tokens": False} | dict.fromkeys(
        (f"pooling_mode_{mode}" for mode in modes), True
    )


def _dense(folder, inputs, outputs, activation, **settings):
    shapes = {"linear.weight": (outputs, inputs)} | ({"linear.bias": (outputs,)} if settings.get("bias", True) else {})
    shapes |= {"residual.weight": (outputs, inputs)} if settings.get("use_residual") else {}
    config = {"in_features": inputs, "out_features": outputs, "activation_function": f"torch.nn.{activation}"}
    return {f"{folder}/config.json": config | settings, f"{folder}/model.safetensors": _random(shapes, outputs)}


def _encoder(kind, tokenizer, **tokenizer_settings):
    as_stored = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": tokenizer.id_to_token(1)}
    return {
        "config.json": _BERT | {"model_type": kind},
        "model.safetensors": _encoder_weights(kind),
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": as_stored | tokenizer_settings,
        "modules.json": _modules("Pooling", "Normalize"),
        "sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": False},
        "1_Pooling/config.json": _old_pooling("mean_tokens"),
    }


def _bert():
    files = _encoder("bert", wordpiece(), tokenizer_class="BertTokenizer")
    files["model.safetensors"]["embeddings.position_ids"] = np.arange(POSITIONS)[None]
    return files


def _newest_layout():
    """The settings, which keep upper case, overrule tokenizer.json."""
    files = _encoder("bert", wordpiece(), tokenizer_class="BertTokenizer", do_lower_case=False, model_max_length=30)
    modes = ["weightedmean", "cls", "max", "mean_sqrt_len_tokens", "lasttoken"]
    files["modules.json"] = _modules(
        "Pooling", "Dense", "Normalize", "Dense", package="sentence_transformers.base.modules"
    )
    files["modules.json"][1]["type"] = "sentence_transformers.sentence_transformer.modules.pooling.Pooling"
    files["sentence_bert_config.json"] = {
        "transformer_task": "feature-extraction",
        "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
        "module_output_name": "token_embeddings",
    }
    files["1_Pooling/config.json"] = {"embedding_dimension": HIDDEN, "pooling_mode": modes, "include_prompt": False}
    prompts = {"prompts": {"query": "the wind: ", "document": ""}, "default_prompt_name": "query"}
    files["config_sentence_transformers.json"] = {"model_type": "SentenceTransformer", "truncate_dim": 20, **prompts}
    first = _dense("2_Dense", 5 * HIDDEN, 48, "modules.activation.Tanh")
    return files | first | _dense("4_Dense", 48, 32, "modules.linear.Identity", bias=False, use_residual=True)


def _roberta():
    """Saved with its head, and made to lower the case."""
    files = _encoder("roberta", _byte_level())
    weights = {f"roberta.{name}": values for name, values in files["model.safetensors"].items()}
    return files | {
        "model.safetensors": weights | {"lm_head.bias": np.zeros(VOCABULARY, np.float32)},
        "sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": True},
        "1_Pooling/config.json": _old_pooling("max_tokens", "cls_token"),
    }


def _distilbert():
    """The oldest layout: the transformer in a subfolder, with only a list of words."""
    files = _encoder("distilbert", wordpiece(), tokenizer_class="DistilBertTokenizer")
    config = {key: _BERT[key] for key in ("vocab_size", "max_position_embeddings", "pad_token_id")}
    files |= {
        "config.json": config | _DISTILBERT | {"model_type": "distilbert"},
        "vocab.txt": "\n".join(word_list()) + "\n",
    }
    inner = "config.json", "model.safetensors", "vocab.txt", "tokenizer_config.json", "sentence_bert_config.json"
    return {f"0_Transformer/{name}": files[name] for name in inner} | {
        "modules.json": _modules("Pooling", transformer="0_Transformer"),
        "1_Pooling/config.json": _old_pooling("mean_tokens"),
    }


def _mpnet():
    """Long enough for every distance to have its bucket."""
    return _encoder("mpnet", wordpiece()) | {"sentence_bert_config.json": {"max_seq_length": POSITIONS - 2}}


def _qwen3():
    """As Qwen3-Embedding is saved: no head, no `model.` before the names, and an end token after each text."""
    with tempfile.TemporaryDirectory() as scratch:
        decoder = make_checkpoint(Path(scratch, "decoder"), "qwen3")
        weights = safetensors.load_file(decoder / "model.safetensors")
        config, settings = (
            json.loads((decoder / name).read_bytes()) for name in ("config.json", "tokenizer_config.json")
        )
    tokenizer = make_tokenizer("qwen3")
    closing = processors.TemplateProcessing("$A <|end|>", special_tokens=[("<|end|>", 1)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), closing])
    as_stored = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<|end|>", "model_max_length": 150}
    return {
        "config.json": config | {"architectures": ["Qwen3ForCausalLM"]},
        "model.safetensors": {name.removeprefix("model."): values for name, values in weights.items()},
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": settings | as_stored,
        "modules.json": _modules("Pooling", "Normalize"),
        "1_Pooling/config.json": _old_pooling("lasttoken"),
        "config_sentence_transformers.json": {
            "prompts": {"query": 'Instruct: "find" {{ it }}\nQuery:', "document": ""}
        },
    }


MODELS = {
    "bert": _bert,
    "newest": _newest_layout,
    "roberta": _roberta,
    "xlm-roberta": lambda: _encoder("xlm-roberta", unigram()),
    "distilbert": _distilbert,
    "mpnet": _mpnet,
    "qwen3": _qwen3,
}


def make_embedding_model(folder, name="bert"):
    write_files(folder, MODELS[name]())
    return folder


if __name__ == "__main__":
    from sentence_transformers import SentenceTransformer

    with tempfile.TemporaryDirectory() as scratch:
        loaded = {name: SentenceTransformer(str(make_embedding_model(Path(scratch, name), name))) for name in MODELS}
        vectors = {name: model.encode(TEXTS, batch_size=1) for name, model in loaded.items()}
        np.savez(EXPECTED, **vectors, qwen3_query=loaded["qwen3"].encode(TEXTS, prompt_name="query", batch_size=1))
