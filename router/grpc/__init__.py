"""The transport of the gRPC API."""
