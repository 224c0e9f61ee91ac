"""The steps of a `tokenizer.json` in the engine's form, with a file for each kind of tokenizer model."""
