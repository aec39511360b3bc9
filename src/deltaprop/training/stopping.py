"""Validation, early stopping, and reduction of the learning rate on a plateau."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.training.distributed import ProcessGroup
from deltaprop.training.history import History
from deltaprop.training.missing_targets import decode_missing_targets
from deltaprop.training.samples import Samples
from deltaprop.training.state import EarlyStoppingState, TrainableModel, TrainState
from deltaprop.training.trainer import TrainerCallback
from deltaprop.validation import validate_field, validate_number

_MIN_LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class EarlyStopping:
    """Stop when the score has not improved for more than `patience` consecutive epochs.

    With validation data the score is that of `fit`'s scorer, or else the validation cost, and the network ends with
    the weights of the best epoch. Without validation data it is the training cost.

    Args:
        patience: The number of epochs without improvement that are tolerated.
        tolerance: The smallest change that counts as an improvement.
        slow_down: If set, the learning rate is divided by this instead, and the fit stops when it is below 1e-6.
        use_validation: False selects the training cost even if there is validation data.

    Raises:
        ValueError: If a number is negative, or `slow_down` is not above 1.

    Examples:
        >>> EarlyStopping(patience=3).tolerance
        0.0001
    """

    patience: float = 10
    tolerance: float = 1e-4
    slow_down: float | None = None
    use_validation: bool = True

    def __post_init__(self) -> None:
        if self.patience != math.inf:
            validate_field(self, "patience")
        validate_field(self, "tolerance")
        if self.slow_down is not None and validate_number("slow_down", self.slow_down) <= 1:
            raise ValueError(f"slow_down must be above 1, not {self.slow_down!r}.")


def count_guaranteed_epochs(stopping: EarlyStopping, state: EarlyStoppingState) -> float:
    """Return the number of epochs that will run at the current learning rate, whatever their scores."""
    return max(1, stopping.patience + 1 - state.stale_epochs)


@dataclass
class ValidationCallback(TrainerCallback):
    """Evaluates `samples` after each epoch. `scorer(y, outputs)` is higher for better outputs."""

    samples: Samples
    scorer: Callable[[Array, Array], float] | None

    def before_commit(self, model: TrainableModel, state: TrainState, entries: History) -> None:
        if not entries.cost:
            return
        (cost, accuracy), outputs, _ = model.engine.evaluate(state.parameters, self.samples)
        entries.validation_cost.append(cost)
        if accuracy is not None:
            entries.validation_accuracy.append(accuracy)
        if self.scorer:
            committed_state, model.train_state = model.train_state, state  # scikit-learn's scorers call the model.
            try:
                y = self.samples.targets
                y = decode_missing_targets(y) if model.engine.net.loss.is_masked else y
                score = self.scorer(y, outputs) if np.isfinite(outputs).all() else np.nan
            finally:
                model.train_state = committed_state
            entries.validation_score.append(float(score))


@dataclass
class EarlyStoppingCallback(TrainerCallback):
    """Applies `stopping`, after `validation` has added its entries. `learning_rate` is the optimizer's.

    Training costs are comparable only on the same data, so they are discarded if `data_fingerprint` has changed.
    """

    stopping: EarlyStopping
    validation: ValidationCallback | None
    learning_rate: float
    group: ProcessGroup
    data_fingerprint: int | None = None

    def on_train_begin(self, model: TrainableModel) -> None:
        """Resume from the latest weights. Reset the state if the score's type or data changed, or after an edit."""
        uses_validation = bool(self.stopping.use_validation and self.validation)
        state = model.get_host_state() if model.train_state.early_stopping.latest else model.train_state
        previous = state.early_stopping
        best = previous.latest and previous.best
        was_edited = best and not all(map(np.array_equal, state.parameters.values(), best.values()))
        has_new_data = len({previous.data_fingerprint, self.data_fingerprint} - {None}) == 2
        if uses_validation != previous.uses_validation or was_edited or has_new_data:
            model.train_state = state.replace(early_stopping=EarlyStoppingState(uses_validation))
        elif previous.best and self.validation:
            entries = History([math.nan])  # The validation data may be new, so the best weights are scored again.
            self.validation.before_commit(model, state.replace(parameters=previous.best), entries)
            resumed = replace(previous, latest=None, best_score=self._get_validation_score(entries))
            model.train_state = state.replace(parameters=previous.latest or state.parameters, early_stopping=resumed)

    def before_commit(self, model: TrainableModel, state: TrainState, entries: History) -> None:
        if not entries.cost:
            return
        stopping, current = self.stopping, state.early_stopping
        uses_validation, best_score, stale_epochs, divisor, best, *_ = vars(current).values()
        costs = entries.objective or entries.cost
        for score in [self._get_validation_score(entries)] if uses_validation else [-cost for cost in costs]:
            stale_epochs = 0 if score >= best_score + stopping.tolerance else stale_epochs + 1
            if score > best_score:
                best_score, best = score, state.parameters if uses_validation else None
        if stale_epochs > stopping.patience:
            if stopping.slow_down and self.learning_rate / divisor > _MIN_LEARNING_RATE:
                stale_epochs, divisor = 0, divisor * stopping.slow_down
            else:
                metric = "validation score" if uses_validation else "training cost"
                entries.converged = True
                entries.stop_reason = (
                    f"Converged: the {metric} did not improve by {stopping.tolerance:g} in {stale_epochs} epochs."
                )
        fingerprint = None if uses_validation else self.data_fingerprint
        state.early_stopping = EarlyStoppingState(
            uses_validation, best_score, stale_epochs, divisor, best, data_fingerprint=fingerprint
        )

    def on_train_end(self, model: TrainableModel) -> None:
        state = model.train_state
        if (best := state.early_stopping.best) and not state.early_stopping.latest:
            stopped = replace(state.early_stopping, latest=state.parameters)
            model.train_state = state.replace(parameters=state.copy_buffers(best), early_stopping=stopped)

    def _get_validation_score(self, entries: History) -> float:
        score = entries.validation_score[-1] if entries.validation_score else -entries.validation_cost[-1]
        return self.group.broadcast_object(score)


class EarlyStoppingReset(TrainerCallback):
    """Discards the early-stopping state of an earlier fit, in a fit without early stopping."""

    def on_train_begin(self, model: TrainableModel) -> None:
        model.train_state = model.train_state.replace(early_stopping=TrainState.early_stopping)
