"""Tests of the store, and of the commands that read it."""
