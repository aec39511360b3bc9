"""One call of `Network.fit`: validate its options, and assemble a `Trainer`, a batch source and callbacks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.formulas.activations import Softmax
from deltaprop.formulas.optimizers import LBFGS
from deltaprop.layers.dropout import Dropout
from deltaprop.layers.steps import list_batch_sums
from deltaprop.training.batches import ArraySource, IterableSource, Shuffler
from deltaprop.training.callbacks import Callback, UserCallbacks, validate_callbacks
from deltaprop.training.config import BatchPenalty, TrainingConfig
from deltaprop.training.engine import Engine
from deltaprop.training.history import History
from deltaprop.training.lbfgs import LBFGSSolver
from deltaprop.training.progress import ProgressBar, ProgressListener, is_progress_shown
from deltaprop.training.samples import Samples
from deltaprop.training.schedules import Schedule
from deltaprop.training.sparse import SparseRows
from deltaprop.training.state import TrainableModel
from deltaprop.training.statistics import LayerRecorder
from deltaprop.training.stopping import EarlyStopping, EarlyStoppingCallback, EarlyStoppingReset, ValidationCallback
from deltaprop.training.synchronization import compute_checksum, describe_options
from deltaprop.training.trainer import Trainer, TrainerCallback
from deltaprop.validation import validate_integer

_FINGERPRINT_ROWS = 256


@dataclass
class NetworkFit:
    """The arguments of `Network.fit` that `TrainingConfig` does not hold."""

    model: TrainableModel
    config: TrainingConfig
    batch_size: int | None
    epochs: int
    schedule: Schedule | None
    stopping: EarlyStopping | None
    scorer: Callable[[Array, Array], float] | None
    shuffle: bool | Shuffler
    callbacks: Sequence[Callback]
    record_layers: bool
    progress: bool | Callable[[float], object] | None

    def __post_init__(self) -> None:
        net = self.model.engine.net
        if net.sizes[-1] == 1 and isinstance(net.activations[-1], Softmax):
            raise ValueError("A softmax of one output is always 1. Choose output='sigmoid' or output='identity'.")
        if net.frozen and not any(parameter.spec.trainable for parameter in net.parameters):
            raise ValueError(f"Every parameter is frozen, so fit has nothing to train: frozen={net.frozen!r}.")
        if self.batch_size is not None:
            self.batch_size = validate_integer("batch_size", self.batch_size, 1)
        self.epochs = validate_integer("epochs", self.epochs, 0)
        for name, cls in (("schedule", Schedule), ("stopping", EarlyStopping)):
            if (value := getattr(self, name)) is not None and not isinstance(value, cls):
                raise ValueError(f"{name} must be None or an instance of {cls.__name__}, not {value!r}.")
        validate_callbacks(self.callbacks)
        if isinstance(self.config.optimizer, LBFGS):
            options = {name: getattr(self.config, name) for name in ("decoupled_weight_decay", "dropout", "clip_norm")}
            options |= {"schedule": self.schedule, "slow_down": self.stopping and self.stopping.slow_down}
            options |= {l.qualified_name: l.probability for l in net.root.walk() if isinstance(l, Dropout)}
            if names := [name for name, value in options.items() if value]:
                raise ValueError(f"L-BFGS is deterministic and full-batch, so it takes no {names[0]}. Use Adam or SGD.")

    def run(self, x: Any, y: Any, sample_weight: Any, validation: Any) -> History:
        """Train on arrays, or on the iterable of batches `x` if `y` is None. Return this fit's history."""
        engine, config = self.model.engine, self.config
        if self.scorer and validation is None:
            raise ValueError("scorer requires validation data. Pass validation=(x, y).")
        if y is None:
            self._validate_iterable(x, sample_weight)
        samples = None if y is None else _create_training_samples(engine, x, y, sample_weight)
        if samples is not None:
            self._validate_batch_size(len(samples))
        validation = None if validation is None else _validate_batch(engine, validation, "validation ")
        if config.group.size > 1:
            options = {n: getattr(self, n) for n in ("batch_size", "epochs", "schedule", "stopping", "record_layers")}
            checksum = validation and compute_checksum(validation.get_arrays().values())
            options["the checksum of the validation data"] = checksum
            config.group.check_ranks_match(describe_options(options))
        with Trainer(self.model, config, self._create_callbacks(samples, validation)) as trainer:
            if samples is None:
                trainer.train(IterableSource(self.epochs, self.schedule, x, partial(_validate_batch, engine)))
            elif not isinstance(config.optimizer, LBFGS):
                trainer.train(self._create_array_source(samples, bool(validation)))
            elif self.epochs:
                LBFGSSolver(trainer, samples, self.epochs).minimize()
        return trainer.history

    def _validate_batch_size(self, row_count: int) -> None:
        is_minibatch = not isinstance(self.config.optimizer, LBFGS)
        has_single_row = row_count == 1 or (is_minibatch and self.batch_size == 1)
        if has_single_row and (calls := list_batch_sums(self.model.engine.net)):
            raise ValueError(
                f"{calls[0].layer.qualified_name} needs batches of at least 2 rows, but batch_size={self.batch_size} "
                f"and len(x)={row_count}. Use a larger batch, or LayerNorm."
            )

    def _validate_iterable(self, x: Any, sample_weight: Any) -> None:
        if hasattr(x, "shape") or not hasattr(x, "__iter__"):
            raise ValueError("y is missing. Pass x and y, or an iterable of (x, y) batches as x.")
        unsupported = {
            "sample_weight": sample_weight is not None,
            "record_layers": self.record_layers,
            "optimizer=LBFGS()": isinstance(self.config.optimizer, LBFGS),
        }
        if names := [name for name, is_set in unsupported.items() if is_set]:
            raise ValueError(f"{names[0]} needs x and y as arrays. A batch may be (x, y) or (x, y, sample_weight).")

    def _create_array_source(self, samples: Samples, has_validation: bool) -> ArraySource:
        penalty = self.config.weight_decay if isinstance(self.config.weight_decay, BatchPenalty) else None
        each_epoch = bool(has_validation or self.callbacks or self.record_layers or self.config.group.size > 1)
        return ArraySource(
            self.epochs, self.schedule, samples, self.batch_size, self.shuffle, penalty, self.stopping, each_epoch
        )

    def _create_callbacks(self, samples: Samples | None, validation: Samples | None) -> list[TrainerCallback]:
        group, validator = self.config.group, ValidationCallback(validation, self.scorer) if validation else None
        callbacks: list[TrainerCallback] = [validator] if validator else []
        if self.record_layers and samples:
            callbacks.append(LayerRecorder(samples))
        if self.stopping:
            learning_rate = getattr(self.config.optimizer, "learning_rate", 0.0)
            # scikit-learn's estimators, which pass a BatchPenalty, carry their best cost over to new data.
            is_tracked = not isinstance(self.config.weight_decay, BatchPenalty)
            fingerprint = _compute_fingerprint(samples) if samples and is_tracked else None
            callbacks.append(EarlyStoppingCallback(self.stopping, validator, learning_rate, group, fingerprint))
        else:
            callbacks.append(EarlyStoppingReset())
        if self.callbacks or group.size > 1:  # Another rank may have callbacks.
            callbacks.append(UserCallbacks(self.callbacks, self.model, group))
        if callable(self.progress):
            callbacks.append(ProgressListener(self.progress))
        elif is_progress_shown(self.progress):
            callbacks.append(ProgressBar.for_epochs(self.epochs, self.model.history))
        return callbacks


def _create_training_samples(engine: Engine, x: Any, y: Any, sample_weight: Any = None, prefix: str = "") -> Samples:
    samples = Samples.from_inputs(engine.net, engine.scaling, x, prefix).with_targets(engine.net, y, sample_weight)
    samples.validate_distributions(engine.net)
    return samples


def _compute_fingerprint(samples: Samples) -> int:
    """Return a checksum of evenly spaced rows, which does not depend on their dtype or layout."""
    rows = np.arange(0, len(samples), len(samples) // _FINGERPRINT_ROWS + 1)
    x = samples.x[rows]
    arrays = x.values if isinstance(x, SparseRows) else x, samples.targets[rows], rows
    with np.errstate(over="ignore"):
        return compute_checksum(np.asarray(array, np.float32) for array in arrays)


def _validate_batch(engine: Engine, batch: Any, prefix: str) -> Samples:
    """Return the samples of (x, y) or (x, y, sample_weight). Errors start with `prefix`."""
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise ValueError(f"{prefix.rstrip(': ')} must be (x, y) or (x, y, sample_weight).")
    samples = _create_training_samples(engine, batch[0], batch[1], batch[2] if len(batch) == 3 else None, prefix)
    samples.validate_finite(engine.net, engine.scaling)
    return samples
