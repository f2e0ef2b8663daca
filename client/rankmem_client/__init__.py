"""Finds the collectors, asks them, and merges their answers."""
