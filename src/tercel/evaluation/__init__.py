"""Metrics for boxes, instance masks and semantic label maps. This package does not import torch."""
