"""ESPCN (Shi et al., 2016): convolutions on the small image, whose last channels become the large one's pixels."""

from typing import Literal

from torch import Tensor, nn
from torch.nn import functional

from exptrain.models.arguments import Shape, Widths


class ESPCN(nn.Module):
    def __init__(
        self,
        input_shape: Shape,
        output_shape: Shape,
        channels: Widths,
        activation: Literal["relu", "tanh"] = "relu",
        residual: bool = True,
    ) -> None:
        super().__init__()
        small, large = [1, *input_shape][-3:], [1, *output_shape][-3:]
        are_images = {len(input_shape), len(output_shape)} <= {2, 3}
        self.depth, self.scale, self.residual = small[0], large[-1] // small[-1], residual
        if not are_images or large != [self.depth, *(side * self.scale for side in small[1:])]:
            raise ValueError(f"ESPCN enlarges images by a whole factor, not {input_shape} to {output_shape}")
        self.has_channel_axis = len(output_shape) == 3
        self.features = nn.Sequential()
        depth, kernel = self.depth, 5
        for filters in channels:
            self.features.append(nn.Conv2d(depth, filters, kernel, padding="same"))
            self.features.append(nn.ReLU(inplace=True) if activation == "relu" else nn.Tanh())
            depth, kernel = filters, 3
        self.output = nn.Conv2d(depth, self.depth * self.scale**2, kernel, padding="same")
        if residual:
            # Training starts from bicubic interpolation.
            for tensor in self.output.parameters():
                nn.init.zeros_(tensor)

    def forward(self, inputs: Tensor) -> Tensor:
        small = inputs.reshape(-1, self.depth, *inputs.shape[-2:]).to(self.output.weight.dtype)
        # Centred, so that the padding is mid-gray.
        large = functional.pixel_shuffle(self.output(self.features(small - 0.5)), self.scale)
        if self.residual:
            large = large + functional.interpolate(small, scale_factor=self.scale, mode="bicubic", antialias=True)
        else:
            large = large + 0.5
        return large if self.has_channel_axis else large[:, 0]
