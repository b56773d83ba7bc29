"""`baton doctor --smoke`: starts the configured pools, and tries what a first deployment needs."""
