"""`baton render`: the files that launch a cluster."""
