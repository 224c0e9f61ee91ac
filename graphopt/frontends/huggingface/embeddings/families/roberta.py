"""RoBERTa and XLM-RoBERTa: BERT, with positions that start after the id of the padding token."""

from graphopt.frontends.huggingface.embeddings.families.bert import Bert


class Roberta(Bert):
    roots = ("roberta.",)

    def first_position(self) -> int:
        return 1 if self.config.get("pad_token_id") == 0 else self.config.size("pad_token_id", 1) + 1
