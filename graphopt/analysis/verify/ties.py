"""A TopK may put scores that are nearly equal in either order, and then all that is gathered by it differs too."""

import numpy as np

from graphopt.mnn.values import Array
from graphopt.runtime.process import Arrays


def in_the_references_order(expected: Arrays, found: Arrays, scores: Array, tolerance: float, noise: float) -> Arrays:
    """`found`, with rows changing places wherever their `scores` are within the tolerance of each other.

    `scores` are the reference's. The rows are those of each output that has the shape of the scores, or starts with it.
    """
    names = [name for name in found if found[name].shape == expected[name].shape and _has_rows(found[name], scores)]
    if not names or scores.dtype.kind != "f":
        return found
    ours, theirs = ({name: side[name].reshape(scores.size, -1) for name in names} for side in (expected, found))
    reordered, count = {name: rows.copy() for name, rows in theirs.items()}, np.squeeze(scores).shape[-1]
    # Rows are the same if integers are equal, and floats are within ten times the tolerance of their usual size.
    slack = {
        name: (rows.dtype.kind == "f") * (10 * tolerance * np.abs(rows).mean() + noise) for name, rows in ours.items()
    }

    def agree(wanted: Array | int, others: Array) -> Array:
        tests = [(np.abs(theirs[name][others] - ours[name][wanted]) <= slack[name]).all(-1) for name in names]
        return np.asarray(np.all(tests, axis=0))

    flat = scores.ravel()
    for ranking in np.arange(scores.size).reshape(-1, count):
        misplaced = ranking[~agree(ranking, ranking)]
        spare, dropped = misplaced, []
        for place in misplaced:
            margin = tolerance * abs(flat[place]) + noise
            near = spare[np.abs(flat[spare] - flat[place]) <= margin]
            if (twins := near[agree(place, near)]).size:
                spare = spare[spare != twins[0]]
                for name in names:
                    reordered[name][place] = theirs[name][twins[0]]
            elif abs(flat[place] - flat[ranking[-1]]) <= margin:  # it lost its place to an equal from beyond the last
                dropped.append(place)
        for name in names if 2 * len(dropped) < count else ():  # or too little would be left to compare
            reordered[name][dropped] = ours[name][dropped]
    return found | {name: rows.reshape(found[name].shape) for name, rows in reordered.items()}


def _has_rows(output: Array, scores: Array) -> bool:
    wanted, own = np.squeeze(scores).shape, np.squeeze(output).shape
    return bool(wanted and output.size) and own[: len(wanted)] == wanted
