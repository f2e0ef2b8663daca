"""Joins ranks, GPUs and processes so that every byte has an owner. Nothing here does I/O or reads a clock."""
