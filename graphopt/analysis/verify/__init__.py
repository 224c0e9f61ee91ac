"""`verify`: run two models and compare their outputs. Start at compare.py, or at text.py for language models."""
