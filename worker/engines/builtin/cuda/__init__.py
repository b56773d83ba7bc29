"""The GPU path: Triton kernels and CUDA graphs."""

import os

# The kernels were tuned with fused multiply-add, which Triton 3.10 turns off unless it is asked for.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
