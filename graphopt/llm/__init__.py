"""Language models: from a Hugging Face checkpoint to a folder for MNN's engine, calibrated and verified on text."""
