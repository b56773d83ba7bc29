"""The HTTP API, all text handling, placement and each request's life."""
