"""Export of a network, with its preprocessing and postprocessing, to a file that runs without PyTorch."""
