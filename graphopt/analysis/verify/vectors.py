"""Run two embedding folders on the same sentences, and measure how far apart their vectors are."""

from pathlib import Path

from graphopt.analysis.verify.measure import summary_of
from graphopt.analysis.verify.report import VerifyReport
from graphopt.errors import OptionError, RunError, option
from graphopt.llm.embedding import VECTOR_ERROR, EmbeddingEngine, EmbeddingRuntime, Likeness
from graphopt.llm.folder import VECTOR, llm_folder_around
from graphopt.llm.sentences import default_sentences, sentences_in
from graphopt.llm.texts import is_text
from graphopt.runtime.capability import examine
from graphopt.runtime.metrics import Distance
from graphopt.runtime.options import INTEGER_ERROR, Verify
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.target import Target
from graphopt.storage.stream import Progress


def compare_vectors(
    reference: Runnable, candidate: Runnable, options: Verify, progress: Progress | None, expected: float = VECTOR_ERROR
) -> VerifyReport:
    """The reference runs here in float32 on unrounded activations. The other keeps its own `memory` setting."""
    if VECTOR not in reference.outputs or VECTOR not in candidate.outputs:
        raise RunError(f"only one of {reference.name} and {candidate.name} is an embedding model")
    if options.inputs is not None and not is_text(options.inputs):
        raise OptionError(
            f"embedding folders are compared on text; give {option('Verify.inputs')} a file with a text on each line"
        )
    texts = default_sentences("held_out") if options.inputs is None else sentences_in(Path(str(options.inputs)))
    llm = llm_folder_around(candidate.path)
    assert llm is not None
    target = options.target._replace(low_memory=options.low_memory or llm.setting("memory", "low") == "low")
    with EmbeddingRuntime() as runtime:
        capability = None if target.is_here else examine(runtime, target)
        found = EmbeddingEngine(runtime, candidate, target).vectors(texts, progress, "Running the model")
        first = EmbeddingEngine(runtime, reference, Target(timeout=options.timeout))
        wanted = first.vectors(texts, progress, "Running the reference")
    if options.low_memory or (capability and capability.is_float16):
        expected = max(expected, INTEGER_ERROR if options.low_memory else VECTOR_ERROR)
    tolerance = expected if options.tolerance is None else options.tolerance

    distance, errors = Distance(VECTOR), []
    for pair in zip(wanted, found, strict=True):
        distance.add(*pair)
        errors.append(distance.last_errors)
    output = summary_of(VECTOR, distance, tolerance, pooled=False)
    notes = [] if output.problem else [f"the worst cosine of one text is {Likeness.of(wanted, found).worst_cosine:.6f}"]
    return VerifyReport(
        ok=output.ok,
        tolerance=tolerance,
        samples=len(texts),
        input_shapes={"texts": [len(texts)]},
        outputs=[output],
        first_difference=None,
        runtime=capability.description if capability else None,
        notes=notes,
        worst_sample=f"the text {texts[errors.index(max(errors))][:60]!r}",
    )
