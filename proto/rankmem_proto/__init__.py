"""The protocol between probes, agents and collectors, and how its channels are set up."""
