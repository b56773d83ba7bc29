"""Triton's API, which is version 2 of KServe's inference protocol, over HTTP and gRPC."""
