"""A file for each command: its help, its examples, and how its report is shown."""
