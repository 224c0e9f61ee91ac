"""Converting sentence-transformers models. The vectors of that package are the reference.

The folder of `--work` keeps the reference's vectors and each converted folder.
"""

import argparse
import json
import os
import random
import re
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from common import GRAPHOPT, heading, row
from quantize import run_with_children

import graphopt

ROWS = {"default": "", "plain": "--plain", "float16": "--fp16", "4 bits": "--bits 4", "within 0.1": "--max-error 0.1"}
# None is among those that graphopt calibrates or measures on.
SHORT = [
    *("", "a", ",", "Hello", "cat", "lol ok", "best pizza near me", "10000000 !!!!!!! hahahaha", "🙂🙂"),
    *("How many people live in Berlin?", "A man is eating a piece of bread.", "A cheetah is running behind its prey."),
    *("東京は日本の首都です。", "यह एक परीक्षण है", "Позначити вказані пакунки", "Où est la bibliothèque ?"),
]
_ON_ARM = 8  # texts, since the emulator is slow: the short ones that do worst on x86


def default_texts():
    """Sentences of Python's manual and of the Apache license, the short texts, and one that is too long."""
    prose = " ".join([*sorted(topics.values()), (Path(__file__).parents[1] / "LICENSE").read_text()])
    sentences = sorted({each for each in re.split(r"(?<=[.?!]) ", " ".join(prose.split())) if 15 < len(each) < 400})
    return [*random.Random(0).sample(sentences, 80), *SHORT, topics["specialnames"][:9000]]


def reference(model, texts, path):
    if not path.exists() or np.load(path)["texts"].tolist() != texts:
        from sentence_transformers import SentenceTransformer

        np.savez(path, texts=texts, vectors=SentenceTransformer(str(model)).encode(texts, batch_size=1))
    return np.load(path)["vectors"]


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def timed_vectors(folder, texts, **changes):
    """On one thread. Also the milliseconds for a text."""
    config = folder / "config.json"
    before = config.read_text()
    config.write_text(json.dumps(json.loads(before) | {"thread_num": 1} | changes))
    try:
        with graphopt.Embedder(folder) as embedder:
            embedder.embed("warm up")
            start = time.perf_counter()
            return embedder.embed(texts), 1000 * (time.perf_counter() - start) / len(texts)
    finally:
        config.write_text(before)


def on_arm(folder, texts, wanted, on_x86):
    short = [at for at in np.argsort(on_x86) if len(texts[at]) < 50][:_ON_ARM]
    python = str(Path(os.environ["GRAPHOPT_RUNTIMES"], "a76"))
    found = graphopt.embed(folder, [texts[at] for at in short], python=python, precision="low")
    return f"{cosines(wanted[short], found).min():.5f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="sentence-transformers folders")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--rows", choices=ROWS, nargs="+", default=["default"])
    parser.add_argument("--texts", type=Path, help="a JSON list of texts, in place of the usual ones")
    parser.add_argument("--arm", action="store_true", help="also in float16, on the A76 of GRAPHOPT_RUNTIMES")
    options = parser.parse_args()
    texts = json.loads(options.texts.read_bytes()) if options.texts else default_texts()
    options.work.mkdir(exist_ok=True)
    columns = (
        "Model",
        "Flags",
        "MB",
        "Of the float size",
        "Worst cosine",
        "Mean",
        "Worst with memory: low",
        "On the A76",
    )
    print(f"{len(texts)} texts")
    heading(*columns, "ms for a text", "Converting")
    for model in options.models:
        wanted = reference(model, texts, options.work / f"{model.name}.npz")
        float_bytes = sum(path.stat().st_size for path in model.glob("*.safetensors"))
        for name in options.rows:
            folder = options.work / f"{model.name} {name}"
            cost = run_with_children([*GRAPHOPT, "convert", model, "-o", folder, "--force", *ROWS[name].split()])
            size = sum(path.stat().st_size for path in folder.iterdir())
            found, milliseconds = timed_vectors(folder, texts)
            own, low = cosines(wanted, found), cosines(wanted, timed_vectors(folder, texts, memory="low")[0])
            sizes = f"{size / 1e6:.1f}", f"{size / float_bytes:.3f}"
            figures = (f"{each:.5f}" for each in (own.min(), own.mean(), low.min()))
            arm = on_arm(folder, texts, wanted, own) if options.arm else "-"
            row(model.name, name, *sizes, *figures, arm, f"{milliseconds:.0f}", cost)


main()
