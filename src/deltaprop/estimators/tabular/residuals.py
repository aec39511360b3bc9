"""The residuals of a small pilot network that sees no table, from which keys are chosen and their effects fitted."""

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.batches import FoldSource
from deltaprop.estimators.tabular.columns import BINS
from deltaprop.estimators.tabular.executor import ResourceBudget
from deltaprop.estimators.tabular.network import PeriodicValidation, initialize_weights, train_network
from deltaprop.estimators.tabular.presets import Preset
from deltaprop.estimators.tabular.training_data import TrainingData
from deltaprop.formulas.activations import ACTIVATIONS, Identity
from deltaprop.formulas.costs import Quadratic
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.embeddings import create_tabular_embedding
from deltaprop.training.engine import Engine
from deltaprop.training.samples import Samples
from deltaprop.training.state import TrainableModel, TrainState


def compute_pilot_residuals(
    data: TrainingData, pilot: Preset, rows: Array, rng: np.random.Generator, budget: ResourceBudget
) -> Array:
    """Return the standardised residuals of the encoded targets of `rows`, which are also its training rows."""
    targets, weights = data.standardize_encoded_targets(rows, data.encoding.encoded_target_count), data.weights[rows]
    preset = pilot.scale_to_table(len(rows), 0)
    ((config,),) = preset.configs_per_fold
    sizes = data.x.shape[1], *preset.hidden, targets.shape[1]
    activations = *[ACTIVATIONS[config.activation]] * len(preset.hidden), Identity()
    input_layers = create_tabular_embedding(data.encoding.embedding_count, BINS)
    net = Architecture.from_sizes(sizes, activations, Quadratic(), np.dtype(np.float32), False, input_layers)
    engine = Engine(net, {}, data.device, budget.thread_count)
    state = TrainState.create_initial(initialize_weights(net, config, np.zeros(targets.shape[1]), rng), rng)
    model = TrainableModel(engine, state.move_to(engine.device))

    all_targets = np.zeros((len(data.x), targets.shape[1]), np.float32)
    all_targets[rows] = targets
    samples = Samples(data.x, all_targets, None if (data.weights == 1).all() else data.weights[:, None])
    source = FoldSource(engine, preset, samples, rows, rng, next(budget.split(2)))
    train_network(model, config, PeriodicValidation(source, 1, lambda *_: False, lambda _: budget.report_progress(0)))
    residuals = targets - engine.predict(model.train_state.parameters, Samples(data.x))[rows]
    residuals -= np.average(residuals, axis=0, weights=weights)
    return np.asarray(residuals / max(np.sqrt(np.average(np.square(residuals).mean(axis=1), weights=weights)), 1e-3))
