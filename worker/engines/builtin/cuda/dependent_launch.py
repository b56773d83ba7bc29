# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Programmatic dependent launch, by which a kernel starts while the one before it still runs.

Most kernels of a small step take less time than their own launch. A kernel that is launched with
`launch_pdl=ENABLED` must call `wait_for_inputs` before it writes anything, and before it reads
anything but weights and the step's records. On GPUs before Hopper, all of this does nothing.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

ENABLED = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
_ENABLED = tl.constexpr(ENABLED)


@triton.jit
def start_next_kernel():
    """The next kernel starts once every program of this one has called this, or has ended."""
    if _ENABLED:
        gdc_launch_dependents()


@triton.jit
def wait_for_inputs():
    """Wait until the kernel before this one has ended."""
    if _ENABLED:
        gdc_wait()


@triton.jit
def wait_if_first():
    """For a program with no work. If none waited, the next kernel could pass the one before."""
    if tl.program_id(0) == 0:
        wait_for_inputs()
