"""The checks of `rankmem doctor`."""
