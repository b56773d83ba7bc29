"""Moves KV blocks between workers: pairing, tickets, leases and transports."""
