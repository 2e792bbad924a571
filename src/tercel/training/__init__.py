"""The training loop and its components, shared by all model families."""
