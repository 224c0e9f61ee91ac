"""The families of embedding models, and the choice among them."""

from graphopt.errors import UnsupportedError, naming
from graphopt.frontends.huggingface.architecture import Architecture
from graphopt.frontends.huggingface.embeddings.encoder import Encoder
from graphopt.frontends.huggingface.embeddings.families.bert import Bert
from graphopt.frontends.huggingface.embeddings.families.distilbert import DistilBert
from graphopt.frontends.huggingface.embeddings.families.mpnet import MPNet
from graphopt.frontends.huggingface.embeddings.families.roberta import Roberta
from graphopt.frontends.huggingface.embeddings.modules import Modules
from graphopt.frontends.huggingface.families import architecture_of
from graphopt.frontends.huggingface.settings import Settings
from graphopt.llm.folder import CONFIG, read_json

# By `model_type`
ENCODERS: dict[str, type[Encoder]] = {
    "bert": Bert,
    "distilbert": DistilBert,
    "mpnet": MPNet,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}
_DECODER = "qwen3"


def architecture_in(modules: Modules) -> Encoder | Architecture:
    config = Settings(read_json(modules.transformer / CONFIG))
    with naming(modules.transformer / CONFIG):
        return _architecture_of(config)


def _architecture_of(config: Settings) -> Encoder | Architecture:
    kind = str(config.get("model_type"))
    if kind not in (*ENCODERS, _DECODER):
        known = ", ".join([*ENCODERS, _DECODER])
        raise UnsupportedError(f"it is an embedding model of the type {kind!r:.80}, and graphopt converts {known}")
    # An embedding model's own code often changes its attention, with no sign of that in the tensors.
    if config.get("auto_map"):
        raise UnsupportedError("it is an embedding model with code of its own (`auto_map`), which is not supported")
    config.refuse_other_values({"quantization_config": ()})
    if kind in ENCODERS:
        return ENCODERS[kind](config)
    config.refuse_other_values({"use_sliding_window": (False,)})
    return architecture_of(config | {"architectures": None})  # no head is used, so any will do
