"""The embedded cluster: a single-machine Ray that starts and stops with `baton serve`."""
