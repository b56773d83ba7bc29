"""The scheduler and block pool that `builtin` and `sim` share."""
