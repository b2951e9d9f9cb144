"""Random streams named by what they are for, so that no result depends on which process draws it."""

import hashlib
import random

import numpy as np
import torch


def derive(*name: int | str) -> int:
    """A 32-bit seed that is a pure function of `name`."""
    return int.from_bytes(hashlib.blake2b(repr(name).encode(), digest_size=4).digest(), "little")


def generator(*name: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive(*name))


def seed_everything(seed: int) -> None:
    """Seeds the global generators of torch, of the GPU that this process has taken, and of numpy and `random`."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
