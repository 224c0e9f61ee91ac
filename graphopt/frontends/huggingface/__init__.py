"""A Hugging Face checkpoint of a language model, as a folder for MNN's engine."""
