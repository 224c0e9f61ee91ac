"""TFLite to plain MNN ops. The passes do the optimizing."""
