"""Takes in the agents' reports."""
