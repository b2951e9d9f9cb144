"""torch's own modules that treat each row alike. Their calls are joined whatever the numbers of rows."""

from torch import nn

_OF_VECTORS = (nn.Linear, nn.GRUCell, nn.LSTMCell, nn.RNNCell)
_OF_ELEMENTS = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus, nn.Tanh, nn.Sigmoid)


def row_dimensions(module: nn.Module) -> int | None:
    """How many of an input's last dimensions make up a row. None if the module may mix rows."""
    kind = None if "forward" in vars(module) else type(module)
    if kind is nn.Sequential and len(module):  # type: ignore[arg-type]
        first, *others = map(row_dimensions, module)  # type: ignore[call-overload]
        return first if all(others) else None  # type: ignore[no-any-return]
    if kind is nn.Embedding:
        return None if module.scale_grad_by_freq else 0
    if kind in (nn.LayerNorm, nn.RMSNorm):
        return 1 if len(module.normalized_shape) == 1 else None  # type: ignore[arg-type]
    return 1 if kind in _OF_VECTORS + _OF_ELEMENTS or (kind is nn.Dropout and not module.training) else None
