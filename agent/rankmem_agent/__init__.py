"""The node daemon: joins ranks, cards and processes, and reports them to a collector."""
