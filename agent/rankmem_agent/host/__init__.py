"""Reads the host's memory, cgroups and processes."""
