"""Records the jobs in tests/jobs, and scores rankmem on the recordings."""
