"""A sentence-transformers folder, as what the engine's `Embedding` class runs; see docs/reference/embeddings.md."""
