"""`check`: find what would crash the runtime or mislead it, without running it. Start at `checker`."""
