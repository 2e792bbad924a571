"""Image decoding, orientation and pixel value mapping."""
