"""The rules, their thresholds, and the hysteresis that decides what fires."""
