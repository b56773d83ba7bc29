"""What the adapters of other projects' engines share."""
