"""Open the model that the user names, and save one without harming a file. Both know of LLM folders."""
