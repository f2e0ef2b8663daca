"""Takes in the agents' reports, and in a large fleet chooses which of them to analyse."""
