"""`python -m cluster.cli` is the `baton` command."""

from cluster.cli.app import main

main()
