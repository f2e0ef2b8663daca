"""Reads the GPUs through NVML."""
