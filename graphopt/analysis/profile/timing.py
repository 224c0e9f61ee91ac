"""The inputs and the op times that a profile and a comparison both need."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from graphopt.analysis.verify.inputs import samples_for
from graphopt.analysis.verify.synthetic_inputs import lifelike_samples
from graphopt.errors import RunError, TimeLimitError
from graphopt.graph.program import Program
from graphopt.mnn.tables import Op
from graphopt.runtime.options import Verify
from graphopt.runtime.race import Entrant, Racetrack, least
from graphopt.runtime.runnable import Runnable, snapshot
from graphopt.runtime.samples import SampleSet
from graphopt.runtime.target import Target
from graphopt.storage.stream import Progress

SECONDS = 1.5  # for each model, and for each of the total and the ops; a slow model takes longer
ROUNDS_WITHOUT_RATIO = 3

OpTimes = dict[Op | None, float]
"""In milliseconds. None stands for the ops that MNN adds by itself."""


def samples_of(model: Runnable, options: Verify) -> tuple[SampleSet, str | None]:
    """The user's samples, or else made-up ones and what they are of."""
    if made_up := lifelike_samples(model.on(Target(timeout=options.timeout)), options):
        return made_up
    return samples_for(model.inputs, options), "seeded noise" if options.inputs is None else None


def op_times(
    track: Racetrack,
    programs: Sequence[Program],
    entrants: Sequence[Entrant],
    notes: list[str],
    progress: Progress | None,
) -> list[OpTimes] | None:
    """For models that are known to run. Only a Session tells when an op starts and ends."""
    target, numbered = entrants[0].model.target, []
    with ExitStack() as stack:
        for program, entrant in zip(programs, entrants, strict=True):
            document = program.document.copy()
            for number, op in enumerate(document.net.oplists or ()):
                op.name = str(number)
            model = replace(stack.enter_context(snapshot(document)), target=target)
            numbered.append(Entrant(model, entrant.samples))
        try:
            seconds = SECONDS * len(programs)
            found = track.race(numbered, seconds, by_op=True, fewest_rounds=ROUNDS_WITHOUT_RATIO, progress=progress)
        except TimeLimitError:
            raise
        except RunError:
            which = "the model" if len(programs) == 1 else "one of the models"
            notes.append(f"ops were not timed: {which} needs MNN's Module API, which does not time single ops")
            return None
    if target.backend != "cpu":
        notes.append("each op's time includes reading its result back from the GPU")
    scopes = (program.graphs[0].scope.ops for program in programs)
    return [
        {ops[number] if number >= 0 else None: time for number, time in least(rounds).items()}
        for ops, rounds in zip(scopes, found, strict=True)
    ]
