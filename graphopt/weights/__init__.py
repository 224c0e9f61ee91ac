"""Weights in other formats. Each format is read into, or written from, one thing: a named set of tensors."""
