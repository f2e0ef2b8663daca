"""The `rankmem` command."""
