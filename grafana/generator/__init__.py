"""Makes the JSON in grafana/dashboards. Run `python -m grafana.generator` from the top of the checkout."""
