"""`convert OWNER/NAME`, with the real client and a small hub of our own."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors import numpy as safetensors

import graphopt
from graphopt.frontends.huggingface.hub import download_adapter, download_checkpoint
from graphopt.frontends.huggingface.repository_name import repository_of
from tests.llm.adapters import make_adapter
from tests.llm.checkpoints import make_checkpoint
from tests.support.llm import edit_json

FIRST, SECOND = "1" * 40, "2" * 40


class Handler(BaseHTTPRequestHandler):
    """Serves single files, and cannot list. The branch moves on after the first file, as if someone were pushing."""

    def do_HEAD(self):
        hub = self.server
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        commit = revision if revision != "main" else SECOND if hub.moves and hub.sent else FIRST
        hub.asked.append(self.path)
        hub.agents.add(self.headers["User-Agent"])
        path, data = hub.root / name / file, b""
        if refusal := hub.refusals.get(name) or hub.refusals.get(file):
            status, headers = refusal
        elif not (hub.root / name).is_dir():
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif not path.is_file():
            status, headers = 404, {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        else:
            data = path.read_bytes()
            status, headers = 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
        self.send_response(status)
        for header in (headers | {"Content-Length": len(data)}).items():
            self.send_header(*header)
        self.end_headers()
        return file, commit, data

    def do_GET(self):
        file, commit, data = self.do_HEAD()
        self.server.sent[file] = commit
        self.wfile.write(data)

    def log_message(self, *message):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.asked, server.sent, server.agents, server.refusals = tmp_path / "hub", [], {}, set(), {}
    server.is_mirror = server.moves = False
    (server.root / "acme").mkdir(parents=True)
    url, cache = f"http://127.0.0.1:{server.server_port}", str(tmp_path / "cache")
    settings = {"HF_ENDPOINT": url, "HF_HUB_CACHE": cache, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "no_proxy": "*"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    # The client has read the environment already.
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    read = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": False}
    for name, value in (read | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": False}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("is_mirror", [False, True])
def test_only_what_is_needed_comes_and_all_of_one_revision(hub, is_mirror):
    hub.is_mirror, hub.moves = is_mirror, True
    source = make_checkpoint(hub.root / "acme/tiny-0.5B", shards=2)
    needed, places = set(contents(source)), json.loads((source / "model.safetensors.index.json").read_bytes())
    places["weight_map"]["model.visual.weight"] = "vision.safetensors"
    edit_json(source / "model.safetensors.index.json", **places)
    for name in ("vision.safetensors", "consolidated.safetensors", "pytorch_model.bin"):
        safetensors.save_file({"model.visual.weight": np.ones(4, "f4")}, source / name)
    steps = []
    report = graphopt.convert("acme/tiny-0.5B", "out", fp16=True, progress=lambda *step: steps.append(step))
    assert hub.sent == dict.fromkeys(needed, FIRST)
    size = (source / "part-model.safetensors").stat().st_size
    assert ("Downloading part-model.safetensors", size, size) in steps and any(FIRST in note for note in report.notes)
    graphopt.convert(source, "local", fp16=True)
    assert contents("out") == contents("local")
    if is_mirror:
        hub.moves = False
        Path("text.txt").write_text("The ferry leaves at noon.")
        assert graphopt.verify("acme/tiny-0.5B", "out", graphopt.Verify(inputs="text.txt")).ok


def test_the_command_takes_an_adapter_too_and_then_needs_no_network(hub, monkeypatch):
    checkpoint, adapter = make_checkpoint(hub.root / "acme/tiny"), make_adapter(hub.root / "acme/tuned")
    command = [sys.executable, "-m", "graphopt", "convert", "acme/tiny", "--lora", "hf://acme/tuned", "--fp16"]
    environment = os.environ | {"AI_AGENT": "anything", "PYTHONPATH": str(Path(graphopt.__file__).parents[1])}
    done = subprocess.run([*command, "-o", "out/"], env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert all("/resolve/" in path for path in hub.asked)
    assert not any("torch/" in agent or "agent/" in agent for agent in hub.agents)

    hub.asked.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    graphopt.convert("acme/tiny", "offline", lora="acme/tuned", fp16=True)
    graphopt.convert(checkpoint, "local", lora=adapter, fp16=True)
    assert contents("out") == contents("offline") == contents("local")
    with pytest.raises(graphopt.FileError, match="not in the cache, and HF_HUB_OFFLINE"):
        graphopt.convert("acme/other", "other")
    assert not hub.asked and not constants.HF_HUB_DISABLE_TELEMETRY


def test_a_refusal_comes_before_the_weights(hub):
    make_checkpoint(hub.root / "acme/experts", num_experts=8)
    make_checkpoint(hub.root / "acme/tiny")
    edit_json(make_adapter(hub.root / "acme/odd") / "adapter_config.json", peft_type="IA3")
    for model, output, options, message in [
        ("acme/experts", "out", {}, "acme/experts: .*mixture of experts"),
        ("acme/odd", "out", {}, "only an adapter.*'tiny/base'"),
        ("acme/tiny", "out", {"lora": "acme/odd"}, "acme/odd: .*IA3"),
        ("acme/tiny", "out", {"lora": "./absent"}, "not the folder of a PEFT adapter"),
        ("acme/tiny", "absent/out", {}, "does not exist"),
        ("acme/tiny", "out", {"outputs": ["x"]}, "does not take"),
    ]:
        with pytest.raises(graphopt.GraphoptError, match=message):
            graphopt.convert(model, output, **options)
    assert set(hub.sent) == {"config.json", "adapter_config.json"}


def test_each_failure_says_why(hub):
    pickled = make_checkpoint(hub.root / "acme/pickled")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    make_checkpoint(hub.root / "acme/tiny")
    (hub.root / "acme/empty").mkdir()
    hub.refusals["acme/gated"] = 403, {"X-Error-Code": "GatedRepo"}
    for name, message in {
        "gated": "it is gated; accept its terms",
        "absent": "no such folder here, and no such model",
        "empty": "no checkpoint of that name",
        "pickled": "other formats are not read",
    }.items():
        with pytest.raises(graphopt.GraphoptError, match=message):
            graphopt.convert(f"acme/{name}", "out")
    hub.refusals["chat_template.jinja"] = 403, {}  # which is not the same as its being absent
    with pytest.raises(graphopt.FileError, match=r"chat_template\.jinja of acme/tiny: .*403"):
        graphopt.convert("acme/tiny", "out")


def test_a_sentence_model_comes_with_its_modules(hub):
    source = make_checkpoint(hub.root / "acme/vectors", "qwen3")
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules]
    (source / "modules.json").write_text(json.dumps(listed))
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true, "word_embedding_dimension": 64}')
    folder = download_checkpoint("acme/vectors", None)
    assert all((folder / name).is_file() for name in ("1_Pooling/config.json", "model.safetensors", "tokenizer.json"))
    adapter = make_adapter(hub.root / "acme/tuned")
    shutil.copy(source / "modules.json", adapter)
    shutil.copytree(source / "1_Pooling", adapter / "1_Pooling")
    assert (download_adapter("acme/tuned", None) / "1_Pooling/config.json").is_file()


def test_what_may_be_a_path_is_never_sent(hub):
    Path("mine").mkdir()
    Path("secrets/plan").mkdir(parents=True)
    for given in ("mine/x", "secrest/plan", "out/model", "Models/x", "run_7/x", "acme/net.onnx", "./acme/x", "acme/x/"):
        for arguments in ({"model": given}, {"model": "acme/tiny", "lora": given}):
            with pytest.raises(graphopt.FileError):
                graphopt.convert(output="result", **arguments)
    for given in (Path("acme/x"), "a/b/c", "x"):
        with pytest.raises(graphopt.FileError):
            graphopt.convert(given, "result")
    with pytest.raises(graphopt.FileError, match=r"since mine exists here; .*write hf://mine/x"):
        graphopt.convert("mine/x", "result")
    assert not hub.asked
    assert repository_of("hf://mine/x") == "mine/x" and repository_of("secrets/plan") is None
    names = ["Qwen/Qwen2.5-0.5B", "mistralai/Mistral-7B-Instruct-v0.3", "microsoft/Phi-3.5-mini-instruct"]
    assert list(map(repository_of, names)) == names
