"""A file for each format, with a `read` that gives a TensorSet, a `write` that takes one, or both."""
