"""Train, score, run and export object detectors and segmenters on your own images."""

import lazy_loader

__version__ = "0.1.0"

# The public names, listed in __init__.pyi, are imported on first use, so `tercel --help` never imports torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
