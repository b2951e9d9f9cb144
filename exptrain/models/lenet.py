"""LeNet as federated benchmarks have it: 5 × 5 convolutions without padding, max pooling and ReLU."""

import itertools
import math

from torch import Tensor, nn

from exptrain.models.arguments import Shape, Widths

_KERNEL = 5


class LeNet(nn.Module):
    def __init__(self, input_shape: Shape, output_shape: Shape, channels: Widths, hidden: Widths) -> None:
        super().__init__()
        if len(input_shape) not in (2, 3):
            raise ValueError(f"LeNet needs images, but a sample has the shape {input_shape}. Try model=mlp")
        self.image_shape, self.output_shape = [1, *input_shape][-3:], output_shape
        depth, *sides = self.image_shape
        self.features, self.head = nn.Sequential(), nn.Sequential()
        for filters in channels:
            # Pooling first gives the same values as ReLU first, for a quarter of the ReLU's work.
            self.features.extend(nn.Sequential(nn.Conv2d(depth, filters, _KERNEL), nn.MaxPool2d(2), nn.ReLU()))
            depth, sides = filters, [(side - _KERNEL + 1) // 2 for side in sides]
        if min(sides) < 1:
            raise ValueError(
                f"images of the shape {input_shape}, channels first, are too small for {len(channels)} convolutions "
                "without padding. Shorten model.channels, or try model=cnn"
            )
        widths = [depth * math.prod(sides), *hidden]
        for inputs, outputs in itertools.pairwise(widths):
            self.head.extend(nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU()))
        self.output = nn.Linear(widths[-1], math.prod(output_shape))

    def forward(self, inputs: Tensor) -> Tensor:
        images = inputs.reshape(-1, *self.image_shape).to(self.output.weight.dtype)
        return self.output(self.head(self.features(images).flatten(1))).view(-1, *self.output_shape)  # type: ignore[no-any-return]
