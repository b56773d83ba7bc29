"""What `baton plan` and `baton bench` found: as a table, as JSON and as a page."""
