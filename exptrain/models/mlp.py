"""A multi-layer perceptron on flattened inputs."""

import itertools
import math

from torch import Tensor, nn

from exptrain.models.arguments import Probability, Shape, Widths


class MLP(nn.Module):
    def __init__(self, input_shape: Shape, output_shape: Shape, hidden: Widths, dropout: Probability = 0.0) -> None:
        super().__init__()
        self.features, self.output_shape = math.prod(input_shape), output_shape
        widths = [self.features, *hidden]
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(widths))
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(widths[-1], math.prod(output_shape))

    def forward(self, inputs: Tensor) -> Tensor:
        values = inputs.reshape(-1, self.features).to(self.output.weight.dtype)
        for layer in self.hidden:
            values = self.dropout(layer(values).relu())
        return self.output(values).view(-1, *self.output_shape)  # type: ignore[no-any-return]
