"""Puts a cluster together: configuration, the Serve application and the `baton` command."""
