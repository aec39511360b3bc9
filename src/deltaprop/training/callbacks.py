"""Callbacks that users supply: functions that take the model after each history entry."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from deltaprop.files.atomic import validate_replaceable
from deltaprop.training.distributed import ProcessGroup
from deltaprop.training.history import History
from deltaprop.training.state import TrainableModel
from deltaprop.training.trainer import TrainerCallback
from deltaprop.validation import validate_integer

STOPPED_BY_CALLBACK = "Stopped by a callback."

type Callback = Callable[[Any], object]
"""Takes the model, with its current weights and history. If it returns True, the fit stops."""


def validate_callbacks(callbacks: object) -> None:
    if not isinstance(callbacks, list | tuple) or not all(map(callable, callbacks)):
        raise ValueError(f"callbacks must be a list of functions that take the model, not {callbacks!r}.")


def run_callbacks(callbacks: Iterable[Callback], model: object) -> bool:
    """Call all `callbacks`, and return whether any asked to stop."""
    results = [callback(model) for callback in callbacks]
    return any(result is True or result is np.True_ for result in results)


@dataclass
class UserCallbacks(TrainerCallback):
    """Calls `callbacks` with `argument` after each history entry. All ranks stop if a callback on one does."""

    callbacks: Sequence[Callback]
    argument: object
    group: ProcessGroup

    def after_commit(self, model: TrainableModel, entries: History) -> str | None:
        should_stop = entries.cost and self.group.all_reduce_any(run_callbacks(self.callbacks, self.argument))
        return STOPPED_BY_CALLBACK if should_stop else None


@dataclass
class Checkpoint:
    """A callback that saves the model. Loaded and fitted again, the model continues exactly as it would have.

    Args:
        path: The model file, which is replaced atomically.
        every: The number of history entries between saves: epochs, or an autoencoder's log entries.

    Raises:
        ValueError: If `every` is below 1.
        OSError: If `path` cannot be written.

    Examples:
        >>> Checkpoint("model.safetensors", every=5).every
        5
    """

    path: str | os.PathLike[str]
    every: int = 1

    def __post_init__(self) -> None:
        validate_integer("every", self.every, 1)
        validate_replaceable(self.path)

    def __call__(self, model: Any) -> None:
        history = model.history_ if hasattr(model, "history_") else getattr(model, "network_", model).history
        if len(history) % self.every == 0:
            model.save(self.path)
