"""Devices, process-wide settings, CUDA graph capture and private torch APIs."""
