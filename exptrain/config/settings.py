"""A run's settings, typed and frozen. Their defaults are in conf/."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from exptrain.errors import ConfigError, suggest

Spec = dict[str, Any]
"""A `_target_` with its arguments, checked against the target's signature when it is built."""
SPECIAL_KEYS = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _split_size(value: Any) -> Any:
    is_count = type(value) is int and value >= 0
    is_fraction = type(value) is float and 0 <= value <= 1
    if value is not None and not is_count and not is_fraction:
        raise ValueError("should be a fraction between 0 and 1, or a whole count of rows")
    return value


def _steps_or_fraction(value: Any) -> Any:
    if type(value) is float and value > 1 and value.is_integer():  # As YAML reads 2e3.
        return int(value)
    if value is not None and not (type(value) is int and value >= 0) and not (type(value) is float and 0 <= value <= 1):
        raise ValueError("should be a whole number of steps, or a fraction of the run between 0 and 1")
    return value


def _seconds(value: Any) -> Any:
    units, written = {"s": 1, "m": 60, "h": 3600, "d": 86400}, r"(\d+(?:\.\d+)?) ?([smhd]) ?"
    if isinstance(value, str) and not re.fullmatch(f"(?:{written})+", value):
        raise ValueError("should be a time such as 45s, 90m, 11h or 1h30m")
    return sum(float(n) * units[unit] for n, unit in re.findall(written, value)) if isinstance(value, str) else value


def _count_or_all(value: Any) -> Any:
    if value not in (None, "all") and not (type(value) is int and value > 0):
        raise ValueError("should be a count of 1 or more, or all")
    return value


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _as_spec(value: Any) -> Any:
    return {"_target_": value} if isinstance(value, str) else value


def as_patterns(value: Any) -> list[str]:
    """Takes one pattern or a list. Numbers become text, since they name the layers of a `Sequential`."""
    return [str(item) for item in _as_list(value)]


Patterns = Annotated[list[str], BeforeValidator(as_patterns)]
Function = str | Spec
"""A dotted name, or a `_target_` with arguments."""
Functions = Annotated[list[Function], BeforeValidator(_as_list)]
Count = Annotated[int, BeforeValidator(_not_a_bool), Field(ge=1)]
Processes = Annotated[Count, Field(le=1024)]
Positive = Annotated[float, BeforeValidator(_not_a_bool), Field(gt=0, allow_inf_nan=False)]
Seed = Annotated[int, BeforeValidator(_not_a_bool), Field(ge=0, lt=2**32)]
SplitSize = Annotated[int | float | None, BeforeValidator(_split_size)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


class Trainer(Section):
    epochs: Count
    batch_size: Count
    shuffle: bool
    device: Literal["auto", "cpu", "cuda"] = "cpu"
    precision: Literal["fp32", "fp64", "bf16", "auto"]
    channels_last: bool
    clip_grad_norm: Positive | None
    validate_every_epochs: Count
    monitor: str
    mode: Literal["min", "max"] | None
    patience: Count | None
    log_every_steps: Count
    checkpoint_every_steps: Count | None
    checkpoint_every_seconds: Positive
    timeout: Positive
    max_restarts: Annotated[int, Field(ge=0)]
    memory_gb: Positive | None
    check_data: bool
    compile: bool | str = False
    speedups: bool = True
    accumulate: Count = 1
    weights: str | None = None
    skip_weights: Patterns = []
    freeze: Patterns = []
    unfreeze: Patterns = []
    max_steps: Count | None = None
    max_time: Annotated[Positive, BeforeValidator(_seconds)] | None = None
    """In seconds."""
    validate_every_steps: Count | None = None
    eval_samples: Count | None = None
    ema: Annotated[float, BeforeValidator(_not_a_bool), Field(ge=0, lt=1)] | None = None
    keep: Annotated[Count | Literal["all"] | None, BeforeValidator(_count_or_all)] = None
    best: Literal["monitor", "last"] | None = None


class Loader(Section):
    workers: Annotated[int, Field(ge=0, le=128)]
    depth: Annotated[Count, Field(le=128)] | None
    """How many batches are loaded ahead. Over 128 could fill a loader's pipe both ways, and deadlock."""
    collate: bool
    collate_fn: Function | None = None
    sampler: Function | None = None
    autobatch: bool = False


class Split(Section):
    kind: Literal["auto", "random", "stratified", "chronological", "group", "kfold"]
    train: SplitSize
    val: SplitSize
    test: SplitSize
    seed: Seed
    per_site: bool = False
    folds: Annotated[Count, Field(ge=2)] | None = None
    fold: Annotated[int, Field(ge=0)] | None = None


class SectionWithTarget(Section):
    """Its fields are the keys that all options share. Any other key is the `_target_`, or one of its arguments."""

    model_config = ConfigDict(extra="allow")

    @property
    def spec(self) -> Spec:
        return dict(self.model_extra or {})


class Strategy(SectionWithTarget):
    workers: Processes | None = None
    threads: Processes | None = None
    transport: Literal["auto", "shm", "gloo"] = "auto"


class Scheduler(SectionWithTarget):
    interval: Literal["step", "epoch", "validation"] = "epoch"
    warmup: Annotated[int | float | None, BeforeValidator(_steps_or_fraction)] = None
    """An int counts steps. A float is a fraction of the run."""


class Phase(Section):
    step: Function
    params: Annotated[Patterns, Field(min_length=1)]
    optimizer: Spec | None = None
    scheduler: Scheduler | None = None
    every: Count = 1


class Hooks(Section):
    before_epoch: Functions = []
    after_step: Functions = []
    after_validation: Functions = []


class Task(Section):
    kind: Literal["auto", "classification", "binary", "regression", "restoration"]
    loss: Annotated[Spec | None, BeforeValidator(_as_spec)]
    step: Function | None
    outputs: Literal["logits", "probabilities"]
    metrics: dict[str, Function] | None = None
    whole_batch: bool = False
    prediction_key: str | None = None
    phases: dict[str, Phase] | None = None

    @property
    def has_own_step(self) -> bool:
        return bool(self.step or self.phases)

    @property
    def step_name(self) -> str | None:
        if self.phases:
            return f"phases {', '.join(self.phases)}"
        return self.step.get("_target_") if isinstance(self.step, dict) else self.step


class Tracking(Section):
    enabled: bool
    uri: str | None
    experiment: Annotated[str, Field(min_length=1, max_length=250)]
    run_name: str | None
    wait: Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Environment(Section):
    env_set: dict[str, Annotated[str, BeforeValidator(str)]] = {}
    env_copy: list[str] = []
    chdir: bool = False


class HydraSection(Section):
    """Those of Hydra's own keys that change what a run does."""

    job: Environment = Environment()
    callbacks: dict[str, Spec | None] = {}
    job_logging: dict[str, Any] | None = None
    hydra_logging: dict[str, Any] | None = None
    verbose: bool | str | list[str] = False
    output_subdir: str | None = None


class Settings(Section):
    choices: dict[str, str]
    """The option taken in each group, such as `{"strategy": "ddp_cpu"}`."""
    seed: Seed
    data: Spec
    split: Split
    model: Spec
    task: Task
    optimizer: Spec
    scheduler: Scheduler
    strategy: Strategy
    trainer: Trainer
    loader: Loader
    tracking: Tracking
    hooks: Hooks = Hooks()
    hydra: HydraSection = HydraSection()

    def changed(self, section: str, **values: Any) -> "Settings":
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})


def check(config: dict[str, Any]) -> Settings:
    try:
        settings = Settings.model_validate(config)
    except ValidationError as error:
        problems = error.errors()
        raise ConfigError("\n".join(_explain(problem) for problem in problems[:5])) from None
    _check_combinations(settings)
    return settings


def _check_combinations(settings: Settings) -> None:
    split = settings.split
    if split.kind != "kfold" and (split.folds, split.fold) != (None, None):
        raise ConfigError("split.folds and split.fold apply only to split=kfold.")
    if split.kind == "kfold" and split.val is not None:
        raise ConfigError("split.val does not apply to split=kfold, where a fold is the validation part.")
    if split.kind == "kfold" and (split.folds is None or split.fold is None or split.fold >= split.folds):
        raise ConfigError(f"split.fold={split.fold} must be below split.folds={split.folds}: it counts from 0.")
    if settings.trainer.skip_weights and not settings.trainer.weights:
        raise ConfigError("trainer.skip_weights needs trainer.weights.")
    if settings.trainer.unfreeze and not settings.trainer.freeze:
        raise ConfigError("trainer.unfreeze makes exceptions to trainer.freeze. Add trainer.freeze='*'.")
    if settings.loader.collate_fn and not settings.loader.collate:
        raise ConfigError("loader.collate_fn does not apply where samples come one at a time: loader.collate=false.")
    if settings.task.phases and (settings.task.step or settings.task.loss):
        raise ConfigError("Each of task.phases has a step of its own, so task.step and task.loss do not apply.")
    for name in (name for name in settings.task.phases or () if not re.fullmatch(r"[\w-]+", name)):
        raise ConfigError(f"task.phases.{name}: a phase's name may have only letters, digits, _ and -.")
    if settings.trainer.patience and settings.trainer.best == "last":
        raise ConfigError(
            "trainer.patience needs a metric to go by, but the last model is the best. Set trainer.monitor."
        )
    if settings.trainer.validate_every_steps and settings.trainer.validate_every_epochs != 1:
        raise ConfigError(
            "trainer.validate_every_steps takes the place of trainer.validate_every_epochs. Set only one."
        )
    if settings.loader.autobatch and settings.loader.collate:
        raise ConfigError("loader.autobatch is for a model that takes one sample at a time. Add loader.collate=false.")
    if settings.loader.autobatch and settings.trainer.compile not in (False, "auto"):
        raise ConfigError("loader.autobatch cannot see into a compiled model. Leave out trainer.compile.")
    if settings.task.whole_batch and not settings.loader.collate:
        raise ConfigError("task.whole_batch does not apply where samples come one at a time: loader.collate=false.")
    if settings.task.whole_batch and settings.task.has_own_step and settings.trainer.accumulate > 1:
        raise ConfigError("task.whole_batch gives task.step the whole batch, so trainer.accumulate cannot cut it.")
    if settings.loader.depth and settings.loader.depth < settings.loader.workers:
        raise ConfigError("loader.depth must be at least loader.workers, or some loaders would have nothing to do.")
    if settings.loader.depth and not settings.loader.workers:
        raise ConfigError("loader.depth needs loader.workers of 1 or more.")


def explain_value(key: str, problem: Any) -> str:
    """Turns one of pydantic's errors into a message that names the key."""
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    text = f"{key}={problem['input']}: {reason}."
    if key == "loader.collate":
        return f"{text} A function goes into loader.collate_fn."
    if problem["type"] == "literal_error":
        options = problem["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        hint = suggest(str(problem["input"]), options)
        return f"{text} {hint}" if hint.endswith("?") else text
    return text


def known_keys() -> list[str]:
    keys = []
    for name, field in Settings.model_fields.items():
        inner = getattr(field.annotation, "model_fields", None)
        keys += [f"{name}.{key}" for key in inner] if inner else [name]
    return keys


def _explain(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "missing":
        return f"{key} is missing. Give it a value."
    if problem["type"] != "extra_forbidden":
        return explain_value(key, problem)
    if isinstance(problem["input"], dict) and problem["input"]:
        key = f"{key}.{next(iter(problem['input']))}"
    same_name = [known for known in known_keys() if known.split(".")[-1] == key.split(".")[-1]]
    hint = f"Did you mean {' or '.join(same_name)}?" if same_name else suggest(key, known_keys())
    if len(problem["loc"]) == 1 and not hint.endswith("?"):
        hint += " A key of your own is allowed if an interpolation uses it."
    return f"There is no key {key}. {hint}"
