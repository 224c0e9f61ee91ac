"""Find the weights that can be quantized, encode them, and put them back."""
