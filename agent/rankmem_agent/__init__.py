"""The node daemon: joins ranks, GPUs and processes, and reports them to a collector."""
