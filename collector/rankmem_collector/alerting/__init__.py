"""Gets alerts to people: whose they are, and the push to Alertmanager."""
