"""`baton inspect`: what Baton makes of a model, found out without loading it."""
