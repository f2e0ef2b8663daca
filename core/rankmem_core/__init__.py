"""What rankmem knows about memory. Pure: no I/O, clock, protobuf or Prometheus."""
