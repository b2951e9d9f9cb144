"""Turns random layers off, so that it does not matter which worker gets which sample."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_KINDS_OF_DROPOUT = ("dropout", "alpha_dropout", "feature_alpha_dropout")
_DROPOUTS = {
    *(getattr(functional, name) for name in (*_KINDS_OF_DROPOUT, "dropout1d", "dropout2d", "dropout3d")),
    *(getattr(torch, name) for name in (*_KINDS_OF_DROPOUT, "feature_dropout")),
}
# The dropout rate is their only positional argument that is a float.
_WITH_DROPOUT_INSIDE = {
    *(functional.multi_head_attention_forward, functional.scaled_dot_product_attention),
    *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
}
# Not 0, so that a gradient still reaches whatever scales the noise.
_CONSTANTS: dict[Any, float] = {
    **dict.fromkeys((torch.rand, torch.rand_like, torch.randn, torch.randn_like), 0.5),
    **dict.fromkeys((Tensor.uniform_, Tensor.normal_), 0.5),
    **dict.fromkeys((torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_), 1.0),
}


class WithoutDraws(TorchFunctionMode):
    """Dropout keeps everything, and noise is constant. The global generator is left as it was."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func in _WITH_DROPOUT_INSIDE:
            args = [0.0 if isinstance(value, float) else value for value in args]
            kwargs = {name: value for name, value in kwargs.items() if name != "dropout_p"}
        if func not in _CONSTANTS or kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        state = torch.get_rng_state()
        drawn = func(*args, **kwargs)
        torch.set_rng_state(state)
        drawn.detach().fill_(_CONSTANTS[func])
        return drawn
