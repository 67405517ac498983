"""A model provider that answers from a script, and refuses an invalid conversation as the real ones do."""
