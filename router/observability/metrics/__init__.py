"""What a router counts, and how Prometheus and the status page read it."""
