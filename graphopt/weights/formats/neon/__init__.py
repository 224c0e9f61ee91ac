"""The NEON text, and how the layers that it can hold are found in a source."""
