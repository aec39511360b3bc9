"""Options and their defaults. `deltaprop --help` imports this module, so it must not import NumPy."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

TaskOption = Literal["classification", "regression"]
LossOption = Literal["squared_error", "absolute_error", "poisson", "gamma", "tweedie", "quantile"]


class UsageError(ValueError):
    """An option is invalid, or conflicts with another option or with the model."""


def drop_unset(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def format_option(name: str) -> str:
    return "--" + name.replace("_", "-")


def get_choice[T](option: str, name: str, choices: Mapping[str, T]) -> T:
    if name not in choices:
        raise UsageError(f"{option} must be one of {', '.join(choices)}, not {name!r}.")
    return choices[name]


def draw_seed() -> int:
    """Return a short random seed, which can be printed and stored in a checkpoint."""
    return secrets.randbelow(1_000_000)


@dataclass(frozen=True)
class NetworkTrainOptions:
    """One field for each option. `None` selects a value that depends on the data, or the default of `Network`."""

    task: TaskOption | None = None
    hidden: list[int] = field(default_factory=lambda: [256, 128])
    activation: str | None = None
    optimizer: str = "adam"
    learning_rate: float | None = None
    momentum: float | None = None
    batch_size: int | None = None
    epochs: int | None = None
    weight_decay: float | None = None
    validation: float = 0.0
    seed: int = field(default_factory=draw_seed)

    def __post_init__(self) -> None:
        if self.momentum and self.optimizer != "sgd":
            raise UsageError("--momentum needs --optimizer sgd.")
        if not 0 <= self.validation < 1:
            raise UsageError(f"--validation must be a fraction in [0, 1), not {self.validation:g}.")
