"""What both worker roles share: work orders in, frames out, and an engine between."""
