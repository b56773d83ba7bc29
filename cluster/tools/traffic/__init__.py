"""Workloads, and what is reported of them, for `baton plan` and `baton bench` alike."""
