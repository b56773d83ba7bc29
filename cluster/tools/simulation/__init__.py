"""Real routers and workers in one process, on a clock and a network that are simulated."""
