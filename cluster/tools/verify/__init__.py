"""`baton verify`: whether an endpoint computes what a reference does."""
