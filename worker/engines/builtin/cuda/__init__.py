"""The GPU path: Triton kernels and CUDA graphs."""

import os

# The kernels were tuned with fused multiply-add, which Triton 3.10 turns off by default.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
