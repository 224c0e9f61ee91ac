"""Another engine for the runtime's worker. This text is run in the worker's own namespace."""

import functools

engines = globals()["ENGINES"]
engines.update(rearranged=functools.partial(engines["module"], rearrange=True))
