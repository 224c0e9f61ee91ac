"""Quantized ONNX: it is lowered as a float model, and then given back its scales and zero points."""
