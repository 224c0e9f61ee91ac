"""Store a model's weights in another encoding, or make it compute in int8. Read pipeline.py first."""
