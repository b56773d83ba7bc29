"""What the `baton` command tells its operator."""

import sys


def say(message: str) -> None:
    print(message, flush=True)


def note(message: str) -> None:
    """For a command whose standard output is its result."""
    print(message, file=sys.stderr, flush=True)


def complain(error: Exception) -> None:
    """One line, whatever the message holds."""
    print("baton:", " ".join(str(error).split()), file=sys.stderr)
