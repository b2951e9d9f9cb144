"""Puts back what training changes in a process, where no fork can be thrown away instead."""

import contextlib
import copy
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from exptrain.data.loading.generators import generators_kept
from exptrain.training.state.objects import ObjectWatch
from exptrain.training.torch_internals import gradient_hooks_of


@contextlib.contextmanager
def borrowed(roots: Mapping[str, Any]) -> Iterator[None]:
    """The objects themselves are used, and not copies, since the user's hooks and closures refer to them."""
    objects = ObjectWatch(roots)
    tensors = [tensor for tensor in objects.tensors().values() if tensor.is_cpu and tensor.is_leaf]
    before = [(tensor.data, tensor.grad, tensor.requires_grad) for tensor in tensors]
    # In one call, so that views of the same memory stay tied.
    for tensor, values in zip(tensors, copy.deepcopy([data for data, _, _ in before]), strict=True):
        tensor.data, tensor.grad = values, None
    try:
        of_gpus = torch.random.fork_rng([] if (gpu := _current_gpu()) is None else {0, gpu})
        with of_gpus, generators_kept(list(roots.values())), _without_new_hooks(tensors), _torch_settings_kept():
            yield
    finally:
        objects.rewind()
        for tensor, (data, gradient, requires_grad) in zip(tensors, before, strict=True):
            tensor.grad = None
            tensor.data, tensor.grad, tensor.requires_grad = data, gradient, requires_grad


@contextlib.contextmanager
def surroundings_kept() -> Iterator[None]:
    """The environment, the working directory and the path for imports."""
    environment, path = dict(os.environ), list(sys.path)
    try:
        with contextlib.chdir("."):
            yield
    finally:
        sys.path[:] = path
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


@contextlib.contextmanager
def _without_new_hooks(tensors: list[torch.Tensor]) -> Iterator[None]:
    """A model that hooks its weights at its first call would do so again, once its flag has been put back."""
    before = {number for tensor in tensors for table in gradient_hooks_of(tensor) for number in table}
    try:
        yield
    finally:
        for table in (table for tensor in tensors for table in gradient_hooks_of(tensor)):
            for number in table.keys() - before:
                del table[number]


@contextlib.contextmanager
def _torch_settings_kept() -> Iterator[None]:
    threads, is_deterministic, gpu = torch.get_num_threads(), torch.backends.cudnn.deterministic, _current_gpu()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.deterministic = is_deterministic
        if gpu != _current_gpu() and gpu is not None:
            torch.cuda.set_device(gpu)


def _current_gpu() -> int | None:
    """None where asking would start CUDA."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
