"""llama.cpp's Q4_K_M of a Llama checkpoint with a byte-level tokenizer. It needs llama.cpp's programs, and `gguf`."""

import json
import subprocess

import gguf
import torch


def _layers(model):
    """Each parameter, its name in GGUF, and the number of heads in which GGUF interleaves its rows."""
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, parameter in model.named_parameters():
        yield parameter, names.get_name(name, try_suffixes=[".weight"]), heads.get(name.split(".")[-2])


def _write_floats(checkpoint, model, path):
    config, tokenizer = model.config, json.loads((checkpoint / "tokenizer.json").read_bytes())
    vocabulary, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if token in special else kinds.NORMAL for token in range(len(vocabulary))])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    for parameter, name, heads in _layers(model):
        rows = parameter.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2) if heads else parameter
        writer.add_tensor(name, rows.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(programs, checkpoint, model, text, path):
    """With an importance matrix from `text`."""
    floats, matrix, text_file = (path.with_suffix(suffix) for suffix in (".f32.gguf", ".imatrix.gguf", ".txt"))
    _write_floats(checkpoint, model, floats)
    text_file.write_text(text, "utf-8")
    for command in (
        [
            programs / "llama-imatrix",
            "-m",
            floats,
            "-f",
            text_file,
            "-o",
            matrix,
            "--parse-special",
            "--no-ppl",
            "-t",
            1,
        ],
        [programs / "llama-quantize", "--imatrix", matrix, floats, path, "Q4_K_M", 1],
    ):
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
    floats.unlink()


def load_weights(path, model):
    """Into transformers' model. That leaves out llama.cpp's rounding of activations, and so favors it a little."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for parameter, name, heads in _layers(model):
        rows = torch.tensor(gguf.dequantize(tensors[name].data, tensors[name].tensor_type))
        parameter.copy_(rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2) if heads else rows)


def speed(programs, path, prompt_tokens, new_tokens):
    """Tokens a second, reading and writing, on one thread."""
    flags = ["-t", 1, "-r", 1, "-p", prompt_tokens, "-n", new_tokens, "-o", "json"]
    said = subprocess.run(
        list(map(str, [programs / "llama-bench", "-m", path, *flags])), check=True, capture_output=True
    )
    return [test["avg_ts"] for test in json.loads(said.stdout)]
