"""Run two folders on the same text, and measure how far apart their predictions are."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from graphopt.analysis.verify.measure import summary_of
from graphopt.analysis.verify.report import VerifyReport
from graphopt.errors import OptionError, RunError, option
from graphopt.llm.engine import Engine
from graphopt.llm.samples import default_texts
from graphopt.llm.texts import SELF, Text, is_text, read_texts
from graphopt.mnn.values import Array
from graphopt.runtime.capability import examine
from graphopt.runtime.metrics import Distance, log_softmax
from graphopt.runtime.options import EXACT_KL, FLOAT16_KL, INTEGER_KL, Verify
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.target import Target
from graphopt.storage.stream import Progress

_MOST_TOKENS, _OWN_TOKENS = 1 << 15, 256


def compare_on_text(
    reference: Runnable, candidate: Runnable, options: Verify, progress: Progress | None, expected: float = EXACT_KL
) -> VerifyReport:
    """The reference runs here in float32 on unrounded activations. Its tokenizer serves both."""
    if options.inputs is not None and not is_text(options.inputs):
        raise OptionError(
            f"LLM folders are compared on text; give {option('Verify.inputs')} a text file, a .jsonl file or a folder"
        )
    texts = None if options.inputs == SELF else _texts(options.inputs)
    target, distance, losses, notes = options.target, Distance("logits"), np.zeros(2), []
    with Runtime() as here, Runtime() as there, ThreadPoolExecutor(1) as pool, np.errstate(all="ignore"):
        capability = None if target.is_here else examine(there, target)
        if options.low_memory or (capability and capability.is_float16):
            expected = max(expected, INTEGER_KL if options.low_memory else FLOAT16_KL)
        first, second = Engine(here, reference, Target(timeout=options.timeout)), Engine(there, candidate, target)
        windows = first.windows(texts, _MOST_TOKENS) if texts else first.own_samples(_OWN_TOKENS, 64, progress)
        if texts and second.windows(texts, _MOST_TOKENS) != windows:
            notes.append(
                f"{candidate.name} tokenizes this text differently; both were given the tokens of {reference.name}"
            )
        for number, ids in enumerate(windows, 1):
            expecting, following = first.logits(ids), ids[1:]
            ahead = pool.submit(next, expecting, None)  # so that the two run side by side
            for found in second.logits(ids):
                wanted = ahead.result()
                ahead = pool.submit(next, expecting, None)
                if wanted is None or wanted.shape != found.shape:
                    raise RunError(f"{reference.name} and {candidate.name} do not have the same vocabulary")
                distance.add(wanted, found)
                losses += [_cross_entropy(logits, following) for logits in (wanted, found)]
                following = following[len(found) :]
            ahead.result()
            if progress:
                progress("Comparing predictions", number, len(windows))
    tolerance, tokens = expected if options.tolerance is None else options.tolerance, sum(map(len, windows))
    output = summary_of("logits", distance, math.inf, pooled=True)
    output = replace(output, ok=output.kl_divergence is not None and output.kl_divergence <= tolerance)
    perplexity = [float(each) if math.isfinite(each) else None for each in np.exp(losses / (tokens - len(windows)))]
    runtime = capability.description if capability else None
    notes.append("the tolerance applies to the KL divergence")
    return VerifyReport(
        output.ok, tolerance, len(windows), {"tokens": [tokens]}, [output], None, runtime, True, notes, perplexity
    )


def _texts(path: object) -> list[Text]:
    return default_texts("held_out") if path is None else read_texts(Path(str(path)))


def _cross_entropy(logits: Array, following: list[int]) -> float:
    """Of each row with its next token, summed."""
    tokens = following[: len(logits)]
    return -float(log_softmax(logits[: len(tokens)])[np.arange(len(tokens)), tokens].sum(dtype=np.float64))
