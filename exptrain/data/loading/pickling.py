"""Samples as bytes."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor


class ArrayPickler(pickle.Pickler):
    @classmethod
    def dumps(cls, value: Any) -> bytes:
        cls(stream := io.BytesIO(), protocol=5).dump(value)
        return stream.getvalue()

    def reducer_override(self, value: Any) -> Any:
        """Tensors travel as arrays: pickle lets us place their bytes, and a view does not take its storage along."""
        is_plain = type(value) is Tensor and value.layout is torch.strided and not value.requires_grad
        return (torch.from_numpy, (value.numpy(),)) if is_plain and value.dtype != torch.bfloat16 else NotImplemented
