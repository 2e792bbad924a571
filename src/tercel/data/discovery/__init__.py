"""Detection of a dataset's format and splits, and of unused files."""
