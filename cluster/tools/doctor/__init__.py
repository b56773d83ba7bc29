"""`baton doctor`: what would keep a cluster from starting on this machine, or slow it down."""
