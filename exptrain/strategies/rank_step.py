"""One rank's step under the synchronous strategies, and the other things that depend on how it is taken."""

from collections.abc import Callable
from typing import Any

from exptrain.training.evaluation import evaluate
from exptrain.training.feed import Batch
from exptrain.training.optim.optimization import Optimization
from exptrain.training.step import Step
from exptrain.training.weights import Weights
from exptrain.training.worker import Worker


class RankStep(Step):
    """As it stands, it is that of `single`. shared_step.py and fixed_shares.py have those for several ranks."""

    optimization: Optimization
    read_whole_batch: Callable[[], Batch]
    """The strategy sets it before each step."""
    is_alone = False
    """Whether rank 0 takes whole batches, and the other ranks idle."""

    def __init__(self, worker: Worker, optimization: Optimization) -> None:
        super().__init__(worker.gradients, optimization)
        self.worker = worker

    def start(self) -> None:
        """The model is as training will find it."""

    def evaluate(self, part: str) -> dict[str, float] | None:
        return evaluate(self.worker, part)

    def load_weights(self, weights: Weights) -> None:
        self.worker.job.model.load_state_dict(weights)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimization.state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimization.load(state["optimizer"])
