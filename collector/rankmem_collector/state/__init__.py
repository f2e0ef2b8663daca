"""The collector's live state: nodes, jobs and their processes, built from the agents' reports."""
