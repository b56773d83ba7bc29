"""Baton's own routes, for probes, Prometheus and the status page."""
