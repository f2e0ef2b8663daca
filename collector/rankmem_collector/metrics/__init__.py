"""The fleet as Prometheus metrics. A series is made from its subject each time, so none outlives it."""
