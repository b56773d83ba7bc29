"""The subcommands of `baton`. Each imports what it needs as it runs, so --help is instant."""
