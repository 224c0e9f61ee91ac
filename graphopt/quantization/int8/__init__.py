"""Make a model compute in int8: which ops do, with which scales and zero points, and how the runtime is told."""
