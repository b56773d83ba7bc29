"""The limit on open files, which bounds how many clients can be connected."""

import resource

# A stream takes a socket at the proxy's front, one at its back and one in the router.
LEAST_OPEN_FILES = 8192
RAISE_HARD_LIMIT = "run the container with --ulimit nofile=65536, or raise LimitNOFILE"


def raise_open_files_limit() -> int:
    """As far as it goes without privileges, for this process and its children. Returns it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard


def open_files_warning(limit: int) -> str | None:
    if limit >= LEAST_OPEN_FILES:
        return None
    return (
        f"the hard limit on open files is {limit}, so fewer than {limit // 3} clients can be "
        f"connected at once: {RAISE_HARD_LIMIT}"
    )
