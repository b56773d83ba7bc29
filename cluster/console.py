"""What the `baton` command tells its operator."""

import sys

from protocol.errors import SetupError


def say(message: str) -> None:
    print(message, flush=True)


def note(message: str) -> None:
    """For a command whose standard output is its result."""
    print(message, file=sys.stderr, flush=True)


def cause_of(error: Exception) -> str:
    """In one line. Only a SetupError's message is written to be read alone."""
    return " ".join((str(error) if isinstance(error, SetupError) else repr(error)).split())


def complain(error: Exception) -> None:
    """One line, whatever the message holds."""
    print("baton:", " ".join(str(error).split()), file=sys.stderr)
