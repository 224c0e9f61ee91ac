"""Choose tensors by their names or their layers' names."""

from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

from graphopt.errors import OptionError, UnsupportedError, option
from graphopt.text import some_names
from graphopt.weights.tensors import TensorSet


def matches(name: str, pattern: str) -> bool:
    """A name always matches itself, even if it has brackets."""
    return name == pattern or fnmatchcase(name, pattern)


def select(source: TensorSet, patterns: Sequence[str], *, whole_layers: bool) -> None:
    """Keep the tensors that match by their own name or by their layer's, in the order of the patterns."""
    labels = {name: {name, source.owner(name)} for name in source.tensors}
    partners: defaultdict[str, set[str]] = defaultdict(set)
    for name in source.tensors:
        partners[source.owner(name)].add(name)
    for layer in source.layers:
        for name in filter(None, (layer.weight, layer.bias)):
            labels[name].add(layer.name)
            partners[layer.name].add(name)

    chosen: list[str] = []
    for pattern in patterns:
        for item in source.left_out:
            if matches(item.name, pattern):
                raise UnsupportedError(f"{source.name}: {option('layers')} chooses '{item.name}', but {item.reason}")
        found = {name for name in source.tensors if any(matches(label, pattern) for label in labels[name])}
        if not found:
            names = some_names(labels) or "none"
            raise OptionError(f"{option('layers')} '{pattern}' matches nothing in {source.name}, which has {names}")
        if whole_layers:
            found = found.union(*(partners[label] for label in {label for name in found for label in labels[name]}))
        chosen += [name for name in source.tensors if name in found]
    source.tensors = {name: source.tensors[name] for name in chosen}
    places = {name: place for place, name in enumerate(source.tensors)}
    source.layers = sorted(
        (layer for layer in source.layers if layer.weight in places), key=lambda layer: places[layer.weight]
    )
    source.left_out = []
