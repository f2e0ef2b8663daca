"""From a rank's samples to its trends, and from its trends to the time that is left."""
