"""Converting a language model, beside the folder that MNN's exporter made of it. transformers is the reference."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from common import GRAPHOPT, heading, measure, row, run_once, scratch
from quantize import run_with_children
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from graphopt.llm.engine import Engine, runnable_of
from graphopt.llm.folder import model_in
from graphopt.runtime.metrics import log_softmax
from graphopt.runtime.process import Runtime
from graphopt.runtime.target import Target

PARTS = ["quality", "cost", "speed", "tokens", "arm", "large"]
QUESTIONS = [  # none is among those of `--calibration self`
    "Why is the sea salty?",
    "Suggest names for a bakery, and say why each works.",
    "How do I reverse a linked list in Java?",
    "Tell me about the life of Marie Curie.",
    "My laptop will not start. What should I check?",
    "Write a speech for a friend's wedding.",
    "What is inflation, and how do central banks fight it?",
    "How should a beginner train for a long run?",
]
_GENERATE = """
import json, sys, MNN.llm
llm = MNN.llm.create(sys.argv[1]); llm.set_config(json.loads(sys.argv[2])); llm.load()
reply = llm.response(sys.argv[3]); done = llm.context
rates = done.prompt_len / done.prefill_us * 1e6, done.gen_seq_len / done.decode_us * 1e6
print(json.dumps([reply, *rates]), file=sys.stderr)
"""


def prose(tokenizer):
    """4,096 tokens: the starts of the eight longest topics in Python's own manual."""
    longest = sorted(set(topics.values()), key=len)[-8:]
    return [tokenizer(" ".join(text.split()))["input_ids"][:512] for text in longest]


def chats(tokenizer, model):
    """Up to 2,048 tokens, which the float model writes."""
    torch.manual_seed(0)
    asked = [[{"role": "user", "content": question}] for question in QUESTIONS]
    tokenizer.padding_side = "left"
    prompts = tokenizer.apply_chat_template(asked, add_generation_prompt=True, padding=True, return_tensors="pt")
    written = model.generate(**prompts, max_length=256, do_sample=True, top_k=0, top_p=1.0, temperature=1.0)
    samples = []
    for prompt, mask, ids in zip(prompts["input_ids"], prompts["attention_mask"], written, strict=True):
        reply = ids[len(prompt) :].tolist()
        end = reply.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in reply else None
        samples.append(prompt[mask == 1].tolist() + reply[:end])
    return samples


def divergence(model, folder, samples, low_memory):
    """The mean KL, and the top-1 agreement."""
    losses, agreements = [], []
    with Runtime() as runtime:
        engine = Engine(runtime, runnable_of(model_in(folder)), Target(low_memory=low_memory, threads=2))
        for ids in samples:
            expected = log_softmax(model(torch.tensor([ids])).logits[0].numpy())
            found = log_softmax(np.concatenate(list(engine.logits(ids))))
            losses.extend((np.exp(expected) * (expected - found)).sum(1))
            agreements.extend(expected.argmax(1) == found.argmax(1))
    return np.mean(losses), np.mean(agreements)


def quality(checkpoint, folders):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    texts, exporter = [prose(tokenizer), chats(tokenizer, model)], None
    heading("Folder", "Weights", *(f"{sum(map(len, each)):,} tokens: KL, ratio, top-1" for each in texts))
    for name, folder in folders.items():
        found = [divergence(model, folder, samples, low_memory=name != "float16") for samples in texts]
        exporter = exporter or found
        cells = (f"{kl:.3g}, {kl / base:.2f}, {top:.0%}" for (kl, top), (base, _) in zip(found, exporter, strict=True))
        row(name, f"{(folder / 'llm.mnn.weight').stat().st_size / 1e6:.2f} MB", *cells)


def generate(folder, prompt, python=sys.executable, **settings):
    """The reply, and the tokens a second of reading the prompt and of writing."""
    settings = {"sampler_type": "greedy", "thread_num": 1, "max_new_tokens": 64} | settings
    command = [python, "-c", _GENERATE, folder / "config.json", json.dumps(settings), prompt]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stderr.splitlines()[-1])


def speed(folders, runs):
    prompt = "Answer each of these at length. " + " ".join(QUESTIONS)
    rounds = [{name: generate(folders[name], prompt)[1:] for name in ("exporter", "plain")} for _ in range(runs)]
    heading("Tokens a second, one thread", "Reading", "Writing")
    for name in rounds[0]:
        row(name, *(f"{statistics.median(each[name][part] for each in rounds):.1f}" for part in (0, 1)))


def tokens(checkpoint, folders):
    """transformers 5 drops SmolLM2's splitting of digits, so the ids to match are those of `tokenizer.json` itself."""
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    original = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    texts = [*topics.values(), "½ of 10², ٣٤", "naïve 你好 🙂\r\n\t  x", *QUESTIONS]
    chat = [
        {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 3, QUESTIONS[:5], strict=False)
    ]
    heading("Folder", f"Same ids, of {len(texts)} texts", "Same chat")
    for name in ("exporter", "plain"):
        with Runtime() as runtime:
            engine = Engine(runtime, runnable_of(model_in(folders[name])), Target(low_memory=True))
            same = sum(engine.tokens(text) == original.encode(text).ids for text in texts)
            rendered = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            row(name, same, engine.rendered(chat) == rendered)


def arm(folder):
    question, a76 = "What is the capital of France?", Path(os.environ["GRAPHOPT_RUNTIMES"], "a76")
    heading("Run", question)
    row("a76, float16", generate(folder, question, a76, precision="low", max_new_tokens=8)[0])
    with scratch(folder) as cache:
        for launch in ("first", "second"):
            row(f"`use_mmap`, {launch}", generate(folder, question, use_mmap=True, tmp_path=cache, max_new_tokens=8)[0])


def large(checkpoint, folder):
    """With the sizes of Qwen2.5-1.5B."""
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
    config = AutoConfig.for_model("qwen2", **sizes, num_attention_heads=12, num_key_value_heads=2)
    config.tie_word_embeddings = True
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "large", max_shard_size="1GB")
    AutoTokenizer.from_pretrained(checkpoint).save_pretrained(folder / "large")
    heading("Random weights", "`convert`")
    row(f"{model.num_parameters():,}", run_once([*GRAPHOPT, "convert", "large", "-o", "large out"], folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=lambda text: Path(text).resolve(), help="a Hugging Face folder")
    parser.add_argument("exported", type=Path, help="the exporter's folder of it: 4 bits, blocks of 64, float16 scales")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    options = parser.parse_args()
    checkpoint, only, convert = options.checkpoint, options.only, [*GRAPHOPT, "convert", options.checkpoint, "-o"]
    with scratch(checkpoint) as parent, torch.no_grad():
        flags = {"plain": []}
        flags |= {"self": ["--calibration", "self"], "float16": ["--fp16"]} if {"quality", "arm"} & set(only) else {}
        folders = {"exporter": options.exported} | {name: Path(parent, name) for name in flags}
        costs = {name: run_with_children([*convert, folders[name], *flags[name]]) for name in flags}
        if "cost" in only:
            heading("Folder", "`convert`")
            for name, cost in (costs | measure({"plain": [*convert, "out"]}, checkpoint, options.runs)).items():
                row(name, cost)
        steps = {
            "quality": lambda: quality(checkpoint, folders),
            "speed": lambda: speed(folders, options.runs),
            "tokens": lambda: tokens(checkpoint, folders),
            "arm": lambda: arm(folders["self"]),
            "large": lambda: large(checkpoint, Path(parent)),
        }
        for part in filter(steps.__contains__, only):
            steps[part]()


main()
