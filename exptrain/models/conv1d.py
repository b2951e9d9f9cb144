"""A 1-D convolutional network, from a signal to a signal of the same or a higher resolution, or to a few values."""

import math
from typing import Literal

from torch import Tensor, nn
from torch.nn import functional

from exptrain.models.arguments import Probability, Shape, Width, Widths

_POOLED_STEPS = 8
_SHORTEST_SIGNAL = 16


class Conv1d(nn.Module):
    def __init__(
        self,
        input_shape: Shape,
        output_shape: Shape,
        channels: Widths,
        kernel_size: Width = 5,
        layout: Literal["auto", "channels_first", "steps_first"] = "auto",
        head: Literal["auto", "signal", "vector"] = "auto",
        dropout: Probability = 0.0,
    ) -> None:
        super().__init__()
        if len(input_shape) not in (1, 2):
            raise ValueError(f"a 1-D CNN needs samples of one or two dimensions, not {input_shape}")
        is_long = len(input_shape) == 2 and input_shape[0] > input_shape[1]
        self.steps_first = is_long if layout == "auto" else layout == "steps_first"
        self.output_shape = output_shape
        self.depth, self.steps = self._depth_and_steps(input_shape)
        self.output_depth, self.output_steps = self._depth_and_steps(output_shape or [1])
        if head == "signal" and len(output_shape) not in (1, 2):
            raise ValueError(f"model.head=signal needs targets of one or two dimensions, not {output_shape}")
        # Samples of shape (steps, features) with a target of as many steps are usually a forecast.
        least = max(self.steps + self.steps_first, _SHORTEST_SIGNAL)
        is_signal = len(output_shape) in (1, 2) and self.output_steps >= least and self.output_steps % self.steps == 0
        self.gives_signal = is_signal if head == "auto" else head == "signal"

        self.features, depth = nn.Sequential(), self.depth
        for filters in channels:
            self.features.extend(nn.Sequential(nn.Conv1d(depth, filters, kernel_size, padding="same"), nn.ReLU()))
            depth = filters
        self.dropout = nn.Dropout(dropout)
        self.output: nn.Conv1d | nn.Linear
        if self.gives_signal:
            scale = math.ceil(self.output_steps / self.steps)
            self.output = nn.Conv1d(depth, self.output_depth * scale, kernel_size, padding="same")
        else:
            self.output = nn.Linear(depth * min(self.steps, _POOLED_STEPS), math.prod(output_shape))

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.output.weight.dtype)
        if self.steps_first:
            signals = inputs.reshape(-1, self.steps, self.depth).mT
        else:
            signals = inputs.reshape(-1, self.depth, self.steps)
        features = self.dropout(self.features(signals))
        if not self.gives_signal:
            pooled = functional.adaptive_avg_pool1d(features, min(self.steps, _POOLED_STEPS))
            return self.output(pooled.flatten(1)).view(-1, *self.output_shape)  # type: ignore[no-any-return]
        # Each coarse step gives the fine steps that it covers, so no convolution runs at the fine resolution.
        fine = self._resized(self.output(features).unflatten(1, (self.output_depth, -1)).mT.flatten(2))
        if self.output_depth == self.depth:
            fine = fine + self._resized(signals)
        return (fine.mT if self.steps_first else fine).reshape(-1, *self.output_shape)

    def _resized(self, signals: Tensor) -> Tensor:
        if signals.shape[2] == self.output_steps:
            return signals
        return functional.interpolate(signals, self.output_steps, mode="linear")

    def _depth_and_steps(self, shape: Shape) -> tuple[int, int]:
        if len(shape) == 1:
            return 1, shape[0]
        return (shape[1], shape[0]) if self.steps_first else (shape[0], shape[1])
