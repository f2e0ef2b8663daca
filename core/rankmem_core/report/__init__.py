"""A job's report, and what every view concludes from it."""
