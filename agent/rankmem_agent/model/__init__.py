"""Joins ranks, cards and processes so that every byte has an owner. Nothing here does I/O or reads a clock."""
