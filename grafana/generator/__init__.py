"""Makes the JSON in grafana/dashboards. `make dashboards` runs it."""
