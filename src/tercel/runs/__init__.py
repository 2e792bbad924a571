"""Run directories: their files, status and lock. This package does not import torch."""
