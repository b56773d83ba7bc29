"""Our own forward pass, on PyTorch and Triton."""
