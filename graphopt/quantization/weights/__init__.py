"""The kinds of weights that a model holds, and the encodings that each can take."""
