"""Reads and checks the configuration, and turns it into what each replica is built from."""
