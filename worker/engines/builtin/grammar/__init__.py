"""Which tokens an order's grammar allows next, by llguidance. Free of torch."""
