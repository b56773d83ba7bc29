"""Counter-based random bits: the same on every device, in every process and in any order."""

from torch import Tensor

# MurmurHash3's 32-bit finaliser.
MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)


def random_bits(counters: Tensor, low_key: Tensor | int, high_key: Tensor | int) -> Tensor:
    """32 bits for each counter under a 64-bit key. Everything is int32, and broadcasts."""
    return _mix(_mix(counters ^ low_key) + high_key)


def _mix(bits: Tensor) -> Tensor:
    # torch has no unsigned shift, so the masks clear the copied sign bits.
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * (MULTIPLIERS[0] - 2**32)
    bits = (bits ^ ((bits >> 13) & 0x7FFFF)) * (MULTIPLIERS[1] - 2**32)
    return bits ^ ((bits >> 16) & 0xFFFF)
