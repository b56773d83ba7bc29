"""The error that the Python API raises."""


class SetupError(Exception):
    """The configuration is not valid, or the cluster could not start. The message says why."""

    # Tracebacks show the public name.
    __module__ = "baton"
