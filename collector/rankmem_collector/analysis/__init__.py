"""Pure functions of samples and time: no I/O, no clock, no protobuf, no Prometheus."""
