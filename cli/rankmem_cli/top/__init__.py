"""`rankmem top`: live jobs and their ranks in a terminal."""
