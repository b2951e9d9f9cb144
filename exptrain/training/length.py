"""How long a run is, whether that was given in epochs or in steps."""

from dataclasses import dataclass

from exptrain.config.settings import Trainer


@dataclass(frozen=True)
class RunLength:
    trainer: Trainer
    steps_per_epoch: int

    @property
    def steps(self) -> int:
        return self.trainer.max_steps or self.trainer.epochs * self.steps_per_epoch

    @property
    def epochs(self) -> int:
        """The last may be cut short."""
        return -(-self.steps // self.steps_per_epoch)

    @property
    def steps_per_validation(self) -> int:
        return self.trainer.validate_every_steps or self.trainer.validate_every_epochs * self.steps_per_epoch

    @property
    def validations(self) -> int:
        return -(-self.steps // self.steps_per_validation)
