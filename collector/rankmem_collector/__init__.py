"""Joins the reports of all nodes into jobs, and serves their metrics and alerts."""
