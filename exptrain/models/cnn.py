"""A small image network: blocks of convolution and pooling, then one hidden layer."""

import math

from torch import Tensor, nn

from exptrain.models.arguments import Probability, Shape, Width, Widths


def has_channels_last(shape: Shape) -> bool:
    return len(shape) == 3 and shape[2] in (1, 3, 4) and shape[0] > 4


class CNN(nn.Module):
    def __init__(
        self,
        input_shape: Shape,
        output_shape: Shape,
        channels: Widths,
        hidden: Width,
        dropout: Probability = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        if len(input_shape) not in (2, 3):
            raise ValueError(f"a CNN needs images, but a sample has the shape {input_shape}. Try model=mlp")
        self.image_shape, self.output_shape = [1, *input_shape][-3:], output_shape
        self.channels_last = has_channels_last(input_shape)
        depth, height, width = (input_shape[2], *input_shape[:2]) if self.channels_last else self.image_shape
        self.features = nn.Sequential()
        for filters in channels:
            self.features.append(nn.Conv2d(depth, filters, 3, padding=1, bias=not batch_norm))
            self.features.append(nn.BatchNorm2d(filters) if batch_norm else nn.Identity())
            # Pooling first gives the same values as ReLU first, for a quarter of the ReLU's work.
            self.features.extend(nn.Sequential(nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()))
            depth, height, width = filters, (height + 1) // 2, (width + 1) // 2
        self.hidden = nn.Linear(depth * height * width, hidden)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(hidden, math.prod(output_shape))

    def forward(self, inputs: Tensor) -> Tensor:
        images = inputs.reshape(-1, *self.image_shape).to(self.output.weight.dtype)
        images = images.movedim(-1, 1).contiguous() if self.channels_last else images
        values = self.hidden(self.dropout(self.features(images).flatten(1))).relu()
        return self.output(self.dropout(values)).view(-1, *self.output_shape)  # type: ignore[no-any-return]
