"""The lowerings, a file for each family of ops. Each reads a node's attributes, and leaves the rest to graph/ops."""

from importlib import import_module
from pkgutil import iter_modules

for _family in iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")  # which registers its ops
