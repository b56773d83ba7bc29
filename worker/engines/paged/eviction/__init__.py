"""Decides which cached blocks are evicted first."""
