"""Train a network on arrays: task inference, scaling, default hyperparameters and checkpoints."""

import math
import time
import zlib
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.task_inference import infer_task
from deltaprop.formulas.optimizers import OPTIMIZERS, Optimizer
from deltaprop.training.distributed import alone, get_process_group
from deltaprop.training.network import Network
from deltaprop.training.trainer import DivergenceError
from deltaprop.workflows.arrays.inference import format_scores, score_network
from deltaprop.workflows.arrays.scaling import fit_input_scaling, fit_standardization
from deltaprop.workflows.arrays.targets import encode_classes, list_classes, to_target_matrix
from deltaprop.workflows.checkpoints import check_fingerprint, read_checkpoint, write_checkpoint
from deltaprop.workflows.options import NetworkTrainOptions, drop_unset, get_choice

_FIXED_OPTIONS = ("task", "hidden", "activation", "validation", "seed")
_FINGERPRINT_ROWS = 64
_MAX_CHECKPOINT_OVERHEAD = 0.02  # As a fraction of the training time.
_MIN_EPOCHS, _MAX_EPOCHS, _MIN_TOTAL_ROWS = 15, 2000, 200_000
_FINAL_EPOCH_FRACTION, _FINAL_RATE_FACTOR = 0.2, 0.1  # A step decay of the learning rate.

# On small data sets, noisy targets need up to a thousand times the weight decay of clean ones.
_WEIGHT_DECAYS = (1e-4, 1e-3, 1e-2, 1e-1)
_SEARCH_ROW_COUNTS, _MAX_SEARCH_PARAMETERS = range(20, 10_001), 70_000
_FOLD_COUNT, _MAX_EVALUATED_FOLDS, _MIN_VALIDATION_ROWS = 5, 3, 300


class NetworkRun:
    """`net` trains on standardised targets, and `build_model` returns a network that predicts in the labels' units.

    With `resume`, an omitted option has its value from the checkpoint.
    """

    def __init__(
        self, x: Array, labels: Array, checkpoint: Path, options: dict[str, Any], device_options: Any, resume: bool
    ) -> None:
        self._checkpoint, self.has_checkpoint, self._next_checkpoint_time = checkpoint, resume, -math.inf
        sampled_rows = x[:: max(1, len(x) // _FINGERPRINT_ROWS)]
        self._fingerprint = [*x.shape, zlib.crc32(sampled_rows.tobytes()), zlib.crc32(labels.tobytes())]
        if resume:
            (config, arrays), options = read_checkpoint(checkpoint, "network", options, _FIXED_OPTIONS)
            check_fingerprint(checkpoint, (config, arrays), self._fingerprint)
        self._is_task_inferred = "task" not in options
        self._options = replace(NetworkTrainOptions(**options), task=options.get("task") or infer_task(labels))
        self._prepare_training(x, labels, self._options, device_options)
        if resume:
            self.net = Network.from_state(config, arrays, **device_options)
            self.net.weights[-1], self.net.biases[-1] = arrays["checkpoint.weights"], arrays["checkpoint.biases"]

    def _prepare_training(self, x: Array, labels: Array, options: NetworkTrainOptions, device_options: Any) -> None:
        training, validation = _split_rows(len(x), options.validation, options.seed)
        output_options: dict[str, Any]
        if options.task == "classification":
            classes = list_classes(labels)
            y = targets = encode_classes(labels, classes)
            self._target_scaling, output_size, output_options = (
                None,
                len(classes),
                {"output": "softmax", "classes": classes},
            )
        else:
            targets = to_target_matrix(labels)
            self._target_scaling = scaling = fit_standardization(targets[training])
            y, output_size = (targets - scaling.shift) / scaling.scale, targets.shape[1]
            output_options = {"output": "identity", "dtype": "float64" if scaling.needs_float64 else "float32"}
        self._x, self._y, self._validation_targets = x[training], y[training], targets[validation]
        self._validation = (x[validation], y[validation]) if options.validation else None
        self.epochs = options.epochs or _get_default_epochs(len(self._x))
        shift, scale = fit_input_scaling(self._x)
        self.net = Network(
            [x.shape[1], *options.hidden, output_size], input_shift=shift, input_scale=scale, seed=options.seed,
            **drop_unset(activation=options.activation), **output_options, **device_options,
        )  # fmt: skip
        hyperparameters = drop_unset(learning_rate=options.learning_rate, momentum=options.momentum or None)
        self._optimizer: Optimizer = get_choice("--optimizer", options.optimizer, OPTIMIZERS)(**hyperparameters)

    def fit_model(self) -> None:
        """Run the remaining epochs. A distributed job may be killed at any time, so it saves periodic checkpoints."""
        group = get_process_group()
        try:
            if self._options.weight_decay is None:
                with alone():  # The trials are too small to distribute.
                    weight_decay = self._search_weight_decay()
                self._options = replace(self._options, weight_decay=group.broadcast_object(weight_decay))
            self._fit_network(
                self.net, self._x, self._y, self.epochs, weight_decay=self._options.weight_decay,
                validation=self._validation, record_layers=True,
                callbacks=[self._save_checkpoint_if_due] if group.size > 1 and not group.rank else [],
            )  # fmt: skip
        except DivergenceError:
            rate = self._optimizer.learning_rate
            raise ValueError(f"Training diverged, so nothing is saved. Try a --learning-rate below {rate:g}.") from None

    def build_model(self) -> Network:
        """Return a copy of the network with the target scaling folded into its last layer, which is linear."""
        model = self.net.copy()
        if self._target_scaling is not None:
            shift, scale = self._target_scaling
            model.weights[-1] = model.weights[-1] * scale[:, None]
            model.biases[-1] = model.biases[-1] * scale + shift
        return model

    def save_checkpoint(self) -> None:
        config, arrays = self.build_model().state()
        # Undoing the target scaling would round the last layer.
        arrays |= {"checkpoint.weights": self.net.weights[-1], "checkpoint.biases": self.net.biases[-1]}
        write_checkpoint(self._checkpoint, "network", (config, arrays), asdict(self._options), self._fingerprint)
        self.has_checkpoint = True

    def describe_setup(self) -> Iterator[str]:
        output_size, validation_count = self.net.sizes[-1], len(self._validation_targets)
        outputs = f"{output_size:,} " + ("classes" if self.net.classes else "targets" if output_size > 1 else "target")
        origin = " (inferred from the labels; --task overrides it)" * self._is_task_inferred
        yield f"Task: {self._options.task}, {outputs}{origin}."
        validation = f", with {validation_count:,} more held out" * bool(validation_count)
        sizes = "-".join(map(str, self.net.sizes))
        yield f"Training {sizes} on {len(self._x):,} samples{validation}. Seed {self._options.seed}."

    def describe_results(self) -> Iterator[str]:
        history, weight_decay = self.net.history, self._options.weight_decay
        yield f"Epoch {len(history)}: cost {history.cost[-1]:.4g}, at a weight decay of {weight_decay:.2g}."
        if self._validation:
            scores = format_scores(score_network(self.build_model(), self._validation[0], self._validation_targets))
            yield f"Held out: {', '.join(f'{name} {value}' for name, value in scores.items())}."

    def _save_checkpoint_if_due(self, network: Network) -> None:
        if (start := time.monotonic()) >= self._next_checkpoint_time:
            self.save_checkpoint()
            self._next_checkpoint_time = start + (time.monotonic() - start) / _MAX_CHECKPOINT_OVERHEAD

    def _fit_network(self, net: Network, x: Array, y: Array, epochs: int, **options: Any) -> None:
        final_optimizer = replace(self._optimizer, learning_rate=self._optimizer.learning_rate * _FINAL_RATE_FACTOR)
        options |= drop_unset(batch_size=self._options.batch_size)
        decay_epoch = epochs - int(epochs * _FINAL_EPOCH_FRACTION)
        for optimizer, end in (self._optimizer, decay_epoch), (final_optimizer, epochs):
            if (remaining_epochs := end - len(net.history)) > 0:
                net.fit(x, y, optimizer=optimizer, epochs=remaining_epochs, **options)

    def _search_weight_decay(self) -> float:
        """Cross-validate if that takes a second or two, and else return the decay of a unit Gaussian prior."""
        x, y, row_count = self._x, self._y, len(self._x)
        if row_count not in _SEARCH_ROW_COUNTS or self.net.architecture.n_parameters > _MAX_SEARCH_PARAMETERS:
            return min(1 / row_count, 1e-3)
        fold_indices = np.random.default_rng(self._options.seed).permutation(row_count) % _FOLD_COUNT
        folds = range(min(math.ceil(_MIN_VALIDATION_ROWS * _FOLD_COUNT / row_count), _MAX_EVALUATED_FOLDS))
        epochs = min(self.epochs, _get_default_epochs(row_count))

        def compute_validation_cost(decay: float, mask: Array) -> float:
            trial = self.net.copy()
            self._fit_network(trial, x[~mask], y[~mask], epochs, weight_decay=decay, progress=False)
            return trial.cost(x[mask], y[mask])

        return min(
            _WEIGHT_DECAYS, key=lambda decay: sum(compute_validation_cost(decay, fold_indices == i) for i in folds)
        )


def _get_default_epochs(row_count: int) -> int:
    return min(max(math.ceil(_MIN_TOTAL_ROWS / row_count), _MIN_EPOCHS), _MAX_EPOCHS)


def _split_rows(row_count: int, fraction: float, seed: int) -> tuple[slice | Array, slice | Array]:
    """Return the training and validation rows. Without validation they are slices, which copy nothing."""
    if not fraction:
        return slice(None), slice(0)
    if (validation_count := max(1, round(fraction * row_count))) == row_count:
        raise ValueError(f"--validation {fraction:g} leaves none of the {row_count:,} samples to train on.")
    mask = np.random.default_rng(seed).permutation(row_count) < validation_count  # Files are often sorted by class.
    return ~mask, mask
