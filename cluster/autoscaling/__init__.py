"""How many replicas each pool, and the router, should have."""
