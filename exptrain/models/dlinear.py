"""DLinear (Zeng et al., 2023): a series' trend and its remainder, each mapped linearly to the steps ahead."""

from torch import Tensor, nn
from torch.nn import functional

from exptrain.errors import ConfigError
from exptrain.models.arguments import Shape, Width


class DLinear(nn.Module):
    """Forecasts each target from its own past alone, with the same weights for all."""

    def __init__(
        self, input_shape: Shape, output_shape: Shape, target_inputs: list[int] | None, kernel: Width = 25
    ) -> None:
        super().__init__()
        if len(input_shape) != 2 or len(output_shape) != 2 or len(target_inputs or []) != output_shape[1]:
            raise ConfigError(
                "model=dlinear forecasts numbers from their own past. It needs data=timeseries and task=regression, "
                "with every target among the inputs. For other data, use model=rnn or model=mlp."
            )
        self.input_shape, self.target_inputs, self.kernel = input_shape, target_inputs, kernel
        self.trend, self.remainder = (nn.Linear(input_shape[0], output_shape[0]) for _ in range(2))
        for layer in (self.trend, self.remainder):
            nn.init.constant_(layer.weight, 1 / input_shape[0])
            nn.init.zeros_(layer.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        series = inputs.reshape(-1, *self.input_shape).mT[:, self.target_inputs].to(self.trend.weight.dtype)
        # The moving average as a difference of running sums, whose cost does not grow with the kernel.
        padded = functional.pad(series, (self.kernel // 2 + 1, (self.kernel - 1) // 2), mode="replicate").cumsum(2)
        trend = (padded[..., self.kernel :] - padded[..., : -self.kernel]) / self.kernel
        return (self.trend(trend) + self.remainder(series - trend)).mT  # type: ignore[no-any-return]
