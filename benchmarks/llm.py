"""Converting a language model, beside MNN's exporter and llama.cpp. transformers is the reference.

The folder of `--work` keeps the reference's logits, each row's model, and its KL. The part `cost` makes our rows anew.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from functools import cached_property
from pathlib import Path
from pydoc_data.topics import topics

import torch
from common import GRAPHOPT, heading, row, run_once, scratch
from quantize import run_with_children
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from graphopt.llm.engine import Engine, runnable_of
from graphopt.llm.folder import model_in
from graphopt.llm.samples import default_texts
from graphopt.runtime.process import Runtime
from graphopt.runtime.target import Target

PARTS = ["cost", "quality", "speed", "tokens", "arm", "large", "block"]
EXPORTER, LLAMA_CPP = "exporter", "Q4_K_M"
OURS = {
    "plain": "--plain",
    "default": "",
    "size": "--max-size {size}",
    "size-4568": "--max-size {size} --widths 4,5,6,8",
    "self": "--calibration self",
    "float16": "--fp16",
}
QUESTIONS = [  # none is among those that calibration uses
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


class Bench:
    def __init__(self, options):
        self.options, self.checkpoint, self.work = options, options.checkpoint, options.work
        self.work.mkdir(parents=True, exist_ok=True)

    def float_model(self):
        return AutoModelForCausalLM.from_pretrained(self.checkpoint, dtype=torch.float32)

    @cached_property
    def reference(self):
        """For prose and for chats: each sample's ids, and its log-probabilities."""
        path = self.work / "reference.pt"
        if not path.exists():
            tokenizer, model = AutoTokenizer.from_pretrained(self.checkpoint), self.float_model()
            texts = prose(tokenizer), chats(tokenizer, model)
            torch.save([[(ids, logits_of(model, ids).log_softmax(1)) for ids in samples] for samples in texts], path)
        return torch.load(path, mmap=True)

    def path(self, name):
        """Of a row's model, which is made if need be."""
        path = self.options.exported if name == EXPORTER else self.work / (name + ".gguf" * (name == LLAMA_CPP))
        if name == LLAMA_CPP and not path.exists():
            import llama_cpp

            render = AutoTokenizer.from_pretrained(self.checkpoint).apply_chat_template
            texts = (x if isinstance(x, str) else render(x, tokenize=False) for x in default_texts("calibration"))
            llama_cpp.quantize(self.options.llama_cpp, self.checkpoint, self.float_model(), "\n".join(texts), path)
        elif name in OURS and not path.exists():
            self.convert(name)
        return path

    def convert(self, name):
        shutil.rmtree(self.work / name, ignore_errors=True)
        (self.work / f"{name}.json").unlink(missing_ok=True)
        flags = OURS[name].format(size=self.options.size).split()
        return run_with_children([*GRAPHOPT, "convert", self.checkpoint, "-o", self.work / name, *flags])

    def divergences(self, name):
        path, kept = self.path(name), self.work / f"{name}.json"
        if kept.exists():
            return json.loads(kept.read_text())
        if name == LLAMA_CPP:
            import llama_cpp

            llama_cpp.load_weights(path, model := self.float_model())
            found = [divergence(samples, lambda ids: logits_of(model, ids)) for samples in self.reference]
        else:
            with Runtime() as runtime:
                engine = Engine(runtime, runnable_of(model_in(path)), Target(low_memory=name != "float16"))

                def on_engine(ids):
                    return torch.cat(list(map(torch.from_numpy, engine.logits(ids))))

                found = [divergence(samples, on_engine) for samples in self.reference]
        kept.write_text(json.dumps(found))
        return found


def logits_of(model, ids):
    return model(torch.tensor([ids])).logits[0]


def divergence(samples, predict):
    """The mean KL, and the top-1 agreement."""
    losses, agreements = [], []
    for ids, expected in samples:
        found = predict(ids).log_softmax(1)
        losses += (expected.exp() * (expected - found)).sum(1).tolist()
        agreements += (expected.argmax(1) == found.argmax(1)).tolist()
    return statistics.fmean(losses), statistics.fmean(agreements)


def cost(bench, rows):
    heading("Row", "`convert`")
    for name in filter(OURS.__contains__, rows):
        row(name, bench.convert(name))


def quality(bench, rows):
    """Ratios are to the first row. A size is that of all the files that the engine reads."""
    counts = (sum(len(ids) for ids, _ in samples) for samples in bench.reference)
    heading("Row", "Size", *(f"{count:,} tokens: KL, ratio, top-1" for count in counts))
    for name in rows:
        pairs = zip(bench.divergences(name), bench.divergences(rows[0]), strict=True)
        cells = (f"{kl:.3g}, {kl / base:.2f}, {top:.0%}" for (kl, top), (base, _) in pairs)
        path = bench.path(name)
        files = [path] if path.is_file() else [file for file in path.iterdir() if file.name != "llm.mnn.json"]
        row(name, f"{sum(file.stat().st_size for file in files) / 1e6:.1f} MB", *cells)


def generate(folder, prompt, python=sys.executable, **settings):
    """The reply, and the tokens a second of reading the prompt and of writing."""
    settings = {"sampler_type": "greedy", "thread_num": 1, "max_new_tokens": 64} | settings
    command = [python, "-c", _GENERATE, folder / "config.json", json.dumps(settings), prompt]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stderr.splitlines()[-1])


def speed(bench, rows):
    def rates(name):
        if name != LLAMA_CPP:
            return generate(bench.path(name), "Answer each of these at length. " + " ".join(QUESTIONS))[1:]
        import llama_cpp

        return llama_cpp.speed(bench.options.llama_cpp, bench.path(name), 128, 64)

    rounds = [{name: rates(name) for name in rows} for _ in range(bench.options.runs)]
    heading("Tokens a second, one thread", "Reading", "Writing")
    for name in rows:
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
    for name in folders:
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


def random_checkpoint(checkpoint, folder, **changes):
    """With the sizes of Qwen2.5-1.5B."""
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
    config = AutoConfig.for_model("qwen2", **sizes | changes, num_attention_heads=12, num_key_value_heads=2)
    config.tie_word_embeddings = True
    if not folder.exists():
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="1GB")
        AutoTokenizer.from_pretrained(checkpoint).save_pretrained(folder)
    return folder


def large(bench):
    source = random_checkpoint(bench.checkpoint, bench.work / "large")
    heading("Random weights", "`convert --plain`")
    with scratch(source) as folder:
        row("1.54 billion", run_once([*GRAPHOPT, "convert", source, "-o", "out", "--plain"], folder))


def block(bench):
    """A block's cost is what a second one adds. The vocabulary is the tokenizer's own, to keep the rest short."""
    vocabulary, costs = AutoConfig.from_pretrained(bench.checkpoint).vocab_size, []
    heading("Blocks of a 1.5B model", "`convert`")
    for blocks in (1, 2):
        sizes = {"num_hidden_layers": blocks, "vocab_size": vocabulary}
        source = random_checkpoint(bench.checkpoint, bench.work / f"blocks-{blocks}", **sizes)
        with scratch(source) as folder:
            costs.append(run_with_children([*GRAPHOPT, "convert", source, "-o", Path(folder, "out")]))
        row(blocks, costs[-1])
    row("Each", f"{costs[1].seconds - costs[0].seconds:.1f} s")


def main():
    def path(text):
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=path, help="a Hugging Face folder")
    parser.add_argument("--work", type=path, required=True, help="a folder for this checkpoint's results")
    parser.add_argument("--exported", type=path, help="the exporter's folder: 4 bits, blocks of 64, float16 scales")
    parser.add_argument("--llama-cpp", type=path, help="the folder of llama.cpp's programs")
    parser.add_argument("--size", default="105MB", help="for the rows with --max-size")
    parser.add_argument("--rows", choices=[EXPORTER, *OURS, LLAMA_CPP], nargs="+")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    options = parser.parse_args()
    peers = {EXPORTER: options.exported, LLAMA_CPP: options.llama_cpp}
    rows = options.rows or [name for name in (EXPORTER, *OURS, LLAMA_CPP) if peers.get(name, True)]
    if not all(peers.get(name, True) for name in rows):
        parser.error("a peer's row needs --exported or --llama-cpp")
    bench = Bench(options)
    steps = {
        "cost": lambda: cost(bench, rows),
        "quality": lambda: quality(bench, rows),
        "speed": lambda: speed(bench, rows),
        "tokens": lambda: tokens(bench.checkpoint, {x: bench.path(x) for x in rows if x in (EXPORTER, "plain")}),
        "arm": lambda: arm(bench.path("default")),
        "large": lambda: large(bench),
        "block": lambda: block(bench),
    }
    with torch.no_grad():
        for part in options.only:
            steps[part]()


main()
