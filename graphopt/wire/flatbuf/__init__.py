"""FlatBuffers, driven by table classes: a reader that checks everything, and a writer. Knows nothing of MNN."""
