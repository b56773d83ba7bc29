"""The `baton` command. Each subcommand imports what it needs as it runs, so --help is instant."""

from cluster.cli.app import main

__all__ = ["main"]
