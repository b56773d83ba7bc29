"""One engine interface and its implementations."""
