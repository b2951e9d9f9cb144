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


def has_drawn() -> bool:
    """Whether any of the global generators has been used since `seed_everything`."""
    seed = torch.initial_seed()
    return (
        not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state())
        or str(np.random.get_state()) != str(np.random.RandomState(seed).get_state())
        or random.getstate() != random.Random(seed).getstate()
    )
