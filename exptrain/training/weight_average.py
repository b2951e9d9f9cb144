"""`trainer.ema`: an exponential moving average of the weights, which is what is validated and saved as the best."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from exptrain.training.device import CPU, moved


class WeightAverage:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self._model, self._decay = model, decay
        self._weights, self._average = dict[str, Tensor](), dict[str, Tensor]()
        self.follow_model()

    def follow_model(self) -> None:
        """Starts an average for each parameter that has none, such as those of a layer that a hook has added."""
        known = set(self._weights.values())
        new = {name: tensor for name, tensor in self._model.named_parameters() if tensor not in known}
        self._weights |= new
        self._average |= {name: tensor.detach().clone() for name, tensor in new.items()}

    def update(self) -> None:
        for name, average in self._average.items():
            if average.is_floating_point() or average.is_complex():
                average.lerp_(self._weights[name].detach(), 1 - self._decay)

    @contextlib.contextmanager
    def in_place_of_weights(self, changing_weights: Callable[[], Any]) -> Iterator[None]:
        """`changing_weights` is the strategy's context, in which every rank may write the same values."""
        raw = {name: tensor.detach().clone() for name, tensor in self._weights.items()}
        with changing_weights():
            self._write(self._average)
        yield
        with changing_weights():
            self._write(raw)

    def state_dict(self) -> dict[str, Tensor]:
        return moved(self._average, CPU)  # type: ignore[no-any-return]

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, average in self._average.items():
            average.copy_(state[name if name in state else name.removesuffix("_orig")])  # It may have been pruned.

    def _write(self, values: dict[str, Tensor]) -> None:
        for name, tensor in self._weights.items():
            tensor.data.copy_(values[name])
