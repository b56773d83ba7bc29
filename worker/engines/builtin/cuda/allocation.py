"""GPU memory that another process can map."""

import ctypes
import weakref

import torch
from torch import Tensor


class _Allocation:
    def __init__(self, size_bytes: int) -> None:
        driver = ctypes.CDLL("libcuda.so.1")
        address = ctypes.c_uint64()
        if code := driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size_bytes)):
            raise MemoryError(f"cannot allocate {size_bytes} bytes on the GPU (CUDA error {code})")
        weakref.finalize(self, driver.cuMemFree_v2, address)
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (size_bytes,),
            "typestr": "|u1",
            "data": (address.value, False),
        }


def allocate_shareable(size_bytes: int) -> Tensor:
    """Bytes on the current GPU, freed with their last view.

    They come straight from the driver: torch's allocator can be configured to use expandable
    segments or stream-ordered pools, and CUDA IPC can export neither.
    """
    torch.cuda.synchronize()  # Makes the device's context current on this thread.
    return torch.as_tensor(_Allocation(size_bytes))
