"""Programs to give to --python."""


def script(folder, text):
    (path := folder / "python").write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path
