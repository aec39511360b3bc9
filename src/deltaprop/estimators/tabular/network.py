"""Initialise and train one network of a member."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from deltaprop.backends.device import Buffer
from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.batches import FoldSource
from deltaprop.estimators.tabular.presets import Hyperparameters
from deltaprop.formulas.optimizers import Adam
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.lookup import find_input_embedding
from deltaprop.layers.updates import ParameterGroup
from deltaprop.training.config import TrainingConfig
from deltaprop.training.history import History
from deltaprop.training.state import TrainableModel
from deltaprop.training.trainer import DivergenceError, Trainer, TrainerCallback

Weights = dict[str, Buffer]

_BETA2 = 0.95
_BIAS_RATE, _LAST_LAYER_RATE = 0.1, 0.3


def initialize_weights(
    net: Architecture, config: Hyperparameters, output_biases: Array, rng: np.random.Generator
) -> Weights:
    """The last layer's weights are zero, so the network starts as the baseline. So are embeddings of levels."""
    weights = net.allocate_parameters()

    def draw_normal(name: str, deviation: float) -> None:
        view = net.parameters_by_name[name].view(weights)
        view[...] = deviation * rng.standard_normal(view.shape, np.float32)

    for l, layer in enumerate(net.dense_layers[:-1]):
        draw_normal(f"weights.{l}", layer.input_size**-0.5)
        draw_normal(f"biases.{l}", config.bias_deviation)
    net.dense_layers[-1].biases.view(weights)[...] = output_biases
    net.parameters_by_name["scales"].view(weights)[...] = 1
    if bin_weights := net.parameters_by_name.get("bin_weights"):
        draw_normal(bin_weights.name, config.curve_deviation * bin_weights.region.rows**-0.5)
    return weights


@dataclass
class PeriodicValidation(TrainerCallback):
    """Calls `validate(weights, progress)` at `validation_count` evenly spaced points of the source's schedule.

    `validate` and `report_progress` return whether to stop. The last weights are always validated.
    """

    source: FoldSource
    validation_count: int
    validate: Callable[[Weights, float], bool]
    report_progress: Callable[[float], bool]
    _finished_count: int = 0

    def after_commit(self, model: TrainableModel, entries: History) -> str | None:
        progress = self.source.schedule.progress
        should_stop, due_count = self.report_progress(progress), int(progress * self.validation_count + 1e-6)
        if should_stop or due_count > self._finished_count:
            self._finished_count = due_count
            should_stop |= self.validate(model.train_state.parameters, progress)
        return "Stopped early." if should_stop else None


def train_network(model: TrainableModel, config: Hyperparameters, validation: PeriodicValidation) -> None:
    """Train `model` on `validation.source`. A chunk takes milliseconds, so no rollback snapshot is made."""
    if validation.validate(model.train_state.parameters, 0.0) or validation.report_progress(0.0):
        return
    training_config = TrainingConfig(
        Adam(config.learning_rate, beta2=_BETA2),
        decoupled_weight_decay=config.weight_decay,
        dropout=config.dropout,
        parameter_groups=_create_parameter_groups(model.engine.net, config),
        schedules_regularization=bool(config.dropout),
    )
    try:
        with Trainer(model, training_config, [validation], snapshot=False) as trainer:
            trainer.train(validation.source)
    except DivergenceError as error:
        message = "Training diverged. Check for targets, sample weights or class weights of very different sizes."
        raise DivergenceError(message) from error


def _create_parameter_groups(net: Architecture, config: Hyperparameters) -> tuple[ParameterGroup, ...]:
    """Under Adam, a learning rate over √fan_in is equivalent to RealMLP's scaling of each matmul by 1 / √fan_in."""
    groups = [
        ParameterGroup("scales", config.scale_rate, config.l1_penalty),
        ParameterGroup("bin_weights", config.curve_rate),
    ]
    if embedding := find_input_embedding(net.root):
        groups += [ParameterGroup(table.name, config.embedding_rate) for table in embedding.tables]
    for layer in net.dense_layers:
        factor = layer.input_size**-0.5 * (_LAST_LAYER_RATE if layer is net.dense_layers[-1] else 1)
        groups += [ParameterGroup(layer.weights.name, factor), ParameterGroup(layer.biases.name, _BIAS_RATE)]
    return tuple(groups)
