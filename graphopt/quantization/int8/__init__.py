"""Make a model compute in int8: which ops do, on which grids, and how the runtime is told."""
