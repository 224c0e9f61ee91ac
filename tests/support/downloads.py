"""Other people's models, from Hugging Face. They are kept in its usual cache."""

import os
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download


def download(repository, file):
    """The path of the file. If it cannot be had, the test skips; with GRAPHOPT_REQUIRE_DOWNLOADS, it fails."""
    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # the client lets the errors of its HTTP library through
        if "GRAPHOPT_REQUIRE_DOWNLOADS" in os.environ:
            raise
        pytest.skip(f"cannot download {file} of {repository}: {error}")
