"""`baton status`."""
