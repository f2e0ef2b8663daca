"""The socket that ranks report to, and what each user may take of it."""
