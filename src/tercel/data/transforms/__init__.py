"""Geometric transforms and augmentation of samples."""
