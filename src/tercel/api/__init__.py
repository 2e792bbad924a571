"""The top-level functions of the Python API, which compose the lower layers."""
