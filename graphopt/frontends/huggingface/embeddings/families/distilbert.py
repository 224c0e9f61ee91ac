"""DistilBERT: BERT without token types, and with other names."""

from typing import ClassVar

from graphopt.frontends.huggingface.embeddings.encoder import BlockNames, Encoder


class DistilBert(Encoder):
    roots = ("distilbert.",)
    renamed_keys: ClassVar[dict[str, str]] = {
        "dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "activation": "hidden_act",
        "layer_norm_eps": "unused",  # transformers always takes 1e-12
    }
    block_names = BlockNames(
        prefix="transformer.layer.{}.",
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        last_norm="output_layer_norm",
    )
