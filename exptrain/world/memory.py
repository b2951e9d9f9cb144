"""Memory that forked processes share.

It is anonymous: it has no name to leak, takes no file descriptor, and is not limited by /dev/shm.
"""

import math
import mmap

import torch


def shared_zeros(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    """Pages take up memory only once they are written."""
    count = math.prod(shape)
    buffer = mmap.mmap(-1, max(count, 1) * dtype.itemsize)
    return torch.frombuffer(buffer, dtype=dtype)[:count].view(shape)
