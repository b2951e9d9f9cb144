"""An LSTM or GRU over inputs of shape (steps, features), which predicts from its last state."""

import math
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor, nn

from exptrain.models.arguments import Probability, Shape, Width


class RNN(nn.Module):
    def __init__(
        self,
        input_shape: Shape,
        output_shape: Shape,
        cell: Literal["lstm", "gru"] = "lstm",
        hidden: Width = 64,
        layers: Annotated[int, Field(ge=1, le=64)] = 1,
        dropout: Probability = 0.0,
    ) -> None:
        super().__init__()
        if len(input_shape) not in (1, 2):
            raise ValueError(f"an RNN needs samples of shape (steps, features), not {input_shape}")
        self.sequence_shape, self.output_shape = [*input_shape, 1][:2], output_shape
        recurrent = nn.LSTM if cell == "lstm" else nn.GRU
        between = dropout if layers > 1 else 0.0
        self.recurrent = recurrent(self.sequence_shape[1], hidden, layers, batch_first=True, dropout=between)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(hidden, math.prod(output_shape))

    def forward(self, inputs: Tensor) -> Tensor:
        states, _ = self.recurrent(inputs.reshape(-1, *self.sequence_shape).to(self.output.weight.dtype))
        return self.output(self.dropout(states[:, -1])).view(-1, *self.output_shape)  # type: ignore[no-any-return]
