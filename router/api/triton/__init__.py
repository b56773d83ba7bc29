"""Triton's generate extension, and its health and metadata routes."""
