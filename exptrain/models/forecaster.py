"""The default model of a time series: an MLP that forecasts changes, so that it follows a trend out of its range."""

import torch
from torch import Tensor, nn

from exptrain.models.arguments import Probability, Shape, Widths
from exptrain.models.mlp import MLP


class Forecaster(nn.Module):
    """Starts out repeating the last value. For classes, or targets that are no inputs, it is a plain MLP."""

    def __init__(
        self,
        input_shape: Shape,
        output_shape: Shape,
        target_inputs: list[int] | None,
        hidden: Widths,
        dropout: Probability = 0.0,
    ) -> None:
        super().__init__()
        self.input_shape, self.target_inputs = input_shape, target_inputs
        self.change = MLP(input_shape, output_shape, hidden, dropout)
        if target_inputs:
            nn.init.zeros_(self.change.output.weight)
            nn.init.zeros_(self.change.output.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.target_inputs:
            return self.change(inputs)  # type: ignore[no-any-return]
        window = inputs.reshape(-1, *self.input_shape).to(self.change.output.weight.dtype)
        last = window[:, -1:]
        # The level still counts for a series that returns to its mean; tanh bounds it for one that does not.
        change: Tensor = self.change(torch.cat([window[:, :-1] - last, last.tanh()], 1))
        return last[..., self.target_inputs] + change
