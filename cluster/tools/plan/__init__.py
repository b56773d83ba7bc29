"""`baton plan`: what a cluster would do with given traffic, and which cluster to use."""
