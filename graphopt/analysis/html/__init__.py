"""The page that `--html` writes: one file, with its figures as JSON and a script that draws them."""
