"""`verify`: run two models and compare their outputs."""
