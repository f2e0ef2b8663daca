"""The parts of `rankmem run`: the job's process, and the monitoring around it."""
