"""Delivers reports to the collectors, and relays questions to them."""
