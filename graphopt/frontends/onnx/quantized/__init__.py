"""Quantized ONNX: it is lowered as a float model, and then given back its levels and its grids."""
