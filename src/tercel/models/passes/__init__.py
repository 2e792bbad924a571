"""Explicit transformations of a module tree. None of them changes a trainable model's state dict keys."""
