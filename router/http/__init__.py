"""The HTTP transport: request bodies, streaming, shutdown and the fast path."""
