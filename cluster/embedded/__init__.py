"""A Ray cluster on this machine alone, which lives as long as `baton serve` does."""
