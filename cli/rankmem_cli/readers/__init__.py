"""Readers of logs and nvidia-smi output, as people really have them."""
