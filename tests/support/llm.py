"""LLM folders, and the engine that runs them."""

import contextlib
import json
import subprocess
import sys

import graphopt
from graphopt.llm.engine import Engine, runnable_of
from graphopt.llm.folder import model_in
from graphopt.mnn.json_form import to_json
from graphopt.runtime.process import Runtime
from graphopt.runtime.target import Target
from tests.support.mnn import stored_net
from tests.support.nets import Builder, packed_weights, write

HEADER = 1 + 2 * 2 + 1 + 16


def make_llm_folder(folder, as_list=False, **settings):
    """Laid out as MNN's exporter does it, but too small to talk. `settings` go into config.json."""
    folder.mkdir()
    b = Builder()
    hidden = b.conv(b.input(1, 32, 1, 1), 32, 32, kernel=1, encode=packed_weights)
    b.conv(hidden, 32, 100, kernel=1, encode=lambda weights: packed_weights(weights, bits=4), name="lm_head")
    model = b.write(folder / "llm.mnn")
    graphopt.externalize(model)
    net = stored_net(model)
    net.extraInfo = None
    write(net, model)
    offset, buffer, alpha, *_ = net.oplists[-1].main.external
    tie = {
        "weight_offset": offset + HEADER,
        "alpha_offset": offset + buffer,
        "alpha_size": alpha,
        "quant_bit": 4,
        "quant_block": 0,
    }
    files = {
        settings.get("llm_config", "llm_config.json"): {
            "hidden_size": 32,
            "prompt": "你好",
            "tie_embeddings": list(tie.values()) if as_list else tie,
        },
        "config.json": {"llm_model": "llm.mnn", "llm_weight": "llm.mnn.weight", "tokenizer_file": "words.txt"},
        "llm.mnn.json": to_json(net),
        "words.txt": "a b c",
        "notes.txt": "not the engine's",
    }
    files["config.json"] |= settings
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content), "utf-8")
    return model


def embedding_bytes(folder):
    """The table and its scales, fetched as the engine fetches them."""
    config = json.loads((folder / "config.json").read_bytes())
    tie = json.loads((folder / config.get("llm_config", "llm_config.json")).read_bytes())["tie_embeddings"]
    start, scales, size = (
        tie[:3] if isinstance(tie, list) else (tie["weight_offset"], tie["alpha_offset"], tie["alpha_size"])
    )
    assert start > 0
    return (folder / config["llm_weight"]).read_bytes()[start : scales + size], scales - start


def greedy_answer(folder, ids=None, **changes):
    """To a question; or to token ids, in ids, since a random model's bytes are not text."""
    call = f"generate({ids}, 12)" if ids else "response('What is the capital of France?')"
    settings, answer = folder / "greedy.json", folder.parent / "answer.txt"
    greedy = {"sampler_type": "greedy", "max_new_tokens": 12, "thread_num": 1}
    settings.write_text(json.dumps(json.loads((folder / "config.json").read_bytes()) | greedy | changes))
    script = (
        f"import sys, MNN; llm = MNN.llm.create(sys.argv[1]); llm.load();open(sys.argv[2], 'w').write(str(llm.{call}))"
    )
    subprocess.run([sys.executable, "-c", script, settings, answer], check=True, capture_output=True)
    settings.unlink()
    return answer.read_text()


@contextlib.contextmanager
def engine_of(folder, **target):
    with Runtime() as runtime:
        yield Engine(runtime, runnable_of(model_in(folder)), Target(**target))


def edit_json(path, **changes):
    """None removes a key."""
    settings = json.loads(path.read_bytes()) | changes
    path.write_text(json.dumps({key: value for key, value in settings.items() if value is not None}))
