"""Any nn.Module will do. Its arguments are the `model` keys in conf/experiment/demo.yaml."""

from torch import Tensor, nn


class Net(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.head = nn.Linear(width, classes)

    def forward(self, points: Tensor) -> Tensor:
        scores: Tensor = self.head(self.hidden(points))
        return scores
