"""Finding, reading and comparing jobs, for `jobs`, `report` and `compare`."""
