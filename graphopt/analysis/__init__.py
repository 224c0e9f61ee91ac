"""Questions about models, which change nothing. Each command has a folder or a file, with its report and its page."""
