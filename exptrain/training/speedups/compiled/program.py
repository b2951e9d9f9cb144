"""A step that has been compiled."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Obstacle(Exception):
    """Why a step cannot be compiled, in words for the user."""


class Program(NamedTuple):
    run: Callable[[list[Tensor]], list[Tensor]]
    """Takes the captured graph's inputs, then a tensor to write each gradient to. Returns what the graph does."""
    differentiated: list[int]
    """Which of the inputs get a gradient."""
    written: list[int]
    """Which of the inputs it changes, such as BatchNorm's statistics."""
    draws: bool
    """Whether it uses torch's random generator."""
