"""The job page: served by the collector, or written as one file."""
