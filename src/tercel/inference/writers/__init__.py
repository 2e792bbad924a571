"""Encoding of predictions as result files and as label files."""
