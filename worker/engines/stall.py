"""When an engine that makes no progress is stuck, and not merely busy."""


def stall_limit_s(expected_s: float) -> float:
    """Far longer than an ordinary delay, because routers move a stuck worker's streams away."""
    return 3 + 20 * expected_s
