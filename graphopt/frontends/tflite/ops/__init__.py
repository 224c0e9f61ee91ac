"""The lowerings. Importing a module registers its ops."""

from graphopt.frontends.tflite.ops import convolution, dense, pooling, resize, weights

__all__ = ["convolution", "dense", "pooling", "resize", "weights"]
