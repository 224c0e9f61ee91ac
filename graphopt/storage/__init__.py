"""Bytes and files: payloads that stay where they are, streamed copies, and atomic writes."""
