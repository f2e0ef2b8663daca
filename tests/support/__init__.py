"""Real processes for tests to use."""
