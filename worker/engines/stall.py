"""When an engine that makes no progress is stuck, and not merely busy."""


def stall_limit_s(expected_s: float) -> float:
    """Wide of any hiccup, as routers move a stuck worker's streams."""
    return 3 + 20 * expected_s
