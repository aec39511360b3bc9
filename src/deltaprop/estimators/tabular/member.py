"""Fit one member on its fold, and evaluate it on the rows that it holds out."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.batches import FoldSource
from deltaprop.estimators.tabular.best_weights import PARTITION_COUNT, BestWeightsTracker
from deltaprop.estimators.tabular.ensemble import Member, TrainedNetwork
from deltaprop.estimators.tabular.executor import ResourceBudget
from deltaprop.estimators.tabular.folds import Fold, sample_stratified
from deltaprop.estimators.tabular.importances import compute_permutation_importances
from deltaprop.estimators.tabular.learned_embeddings import EmbeddingLayout
from deltaprop.estimators.tabular.member_tables import fit_member_tables
from deltaprop.estimators.tabular.network import PeriodicValidation, initialize_weights, train_network
from deltaprop.estimators.tabular.presets import Hyperparameters
from deltaprop.estimators.tabular.target_encoding import write_target_encodings
from deltaprop.estimators.tabular.tasks import ClassificationTask
from deltaprop.estimators.tabular.training_data import TrainingData
from deltaprop.training.engine import Engine
from deltaprop.training.samples import Samples
from deltaprop.training.state import TrainableModel, TrainState

_IMPORTANCE_WORK_FRACTION = 0.08  # The rows predicted for the importances, relative to the rows of all steps.
_IMPORTANCE_ROW_RANGE = 32, 1000


class FoldResult(NamedTuple):
    """A member and its evaluation.

    Attributes:
        rows: The held-out rows that were predicted.
        outputs: (networks, rows, outputs), from the member's weights.
        unbiased_outputs: The same from weights that were chosen without these rows, for the scores.
        baseline: The best constant outputs for the training rows.
        importances: (networks, used columns).
        steps: The fewest that a network took before its time ran out, or the preset's number if none was shortened.
        held_out_rows: All that the fold holds out, of which `rows` may be a sample.
    """

    member: Member
    rows: Array
    outputs: Array
    unbiased_outputs: Array
    baseline: Array
    importances: Array
    steps: int
    held_out_rows: Array


def fit_member(
    data: TrainingData, fold: Fold, configs: Sequence[Hyperparameters], rng: np.random.Generator, budget: ResourceBudget
) -> FoldResult:
    """Train a network for each of `configs`. Each keeps the weights that did best on the fold's validation rows."""

    def sample_rows(rows: Array) -> Array:
        return np.asarray(rows[sample_stratified(data.targets[rows, 0], data.max_held_out_rows, rng)])

    task, validation_rows = data.task, sample_rows(fold.validation)
    test_rows = validation_rows if fold.test is None else sample_rows(fold.test)
    levels, layout = data.encoding.find_levels(data.values), EmbeddingLayout(data.encoding, len(configs))
    x, tables = fit_member_tables(data, fold.training, levels, rng, next(budget.split(2)))
    test_x, test_levels = x[test_rows], [table_levels[test_rows] for table_levels in levels]
    x = layout.build_training_inputs(x, levels, fold.training, rng)
    row_weights = None if (data.weights == 1).all() else data.weights[:, None]
    is_labelled = isinstance(task, ClassificationTask)
    samples = Samples(x, data.targets if is_labelled else task.encode_targets(data.targets), row_weights, is_labelled)
    validation = x[validation_rows]
    partitions = data.partition_rows(validation_rows, PARTITION_COUNT, rng)
    encoded_targets = task.encode_targets(data.targets[validation_rows])
    biases = task.invert_output_activation(
        task.compute_baseline(data.targets[fold.training], data.weights[fold.training])
    )
    networks: list[TrainedNetwork] = []
    outputs, unbiased_outputs, importances, step_counts = [], [], [], []
    for config, network_budget in zip(configs, budget.split(len(configs)), strict=True):
        ensemble_engine = data.get_engine(config.activation, data.device, budget.thread_count)
        engine = replace(ensemble_engine, net=layout.build_training_architecture(ensemble_engine.net))
        predict = partial(engine.predict, samples=Samples(validation))
        best = BestWeightsTracker(
            predict,
            task,
            encoded_targets,
            data.weights[validation_rows],
            partitions,
            config.max_stale_fraction,
            engine.device,
        )
        state = TrainState.create_initial(initialize_weights(engine.net, config, biases, rng), rng)
        source = FoldSource(engine, data.preset, samples, fold.training, rng, network_budget)
        callback = PeriodicValidation(source, data.preset.validation_count, best.update, network_budget.report_progress)
        train_network(TrainableModel(engine, state.move_to(engine.device)), config, callback)
        steps = source.schedule_steps
        if fold.test is not None:
            best.outputs = best.unbiased_outputs = engine.predict(best.weights, Samples(x[test_rows]))
        weights = layout.export_weights(best.download_weights(), ensemble_engine.net, len(networks), tables)
        networks.append(TrainedNetwork(config.activation, weights))
        write_target_encodings(test_x, tables, test_levels)
        outputs.append(best.outputs)
        unbiased_outputs.append(best.unbiased_outputs)
        importances.append(
            _measure_importances(data, ensemble_engine, networks[-1], test_x, test_rows, steps, network_budget)
        )
        step_counts.append(steps)
    baseline = task.compute_baseline(data.targets[fold.training], data.score_weights[fold.training])
    return FoldResult(
        Member(networks, tables), test_rows, np.array(outputs), np.array(unbiased_outputs),
        baseline, np.array(importances), min(step_counts), fold.validation if fold.test is None else fold.test,
    )  # fmt: skip


def _measure_importances(
    data: TrainingData,
    engine: Engine,
    network: TrainedNetwork,
    x: Array,
    rows: Array,
    steps: int,
    budget: ResourceBudget,
) -> Array:
    columns = data.encoding.inputs_by_column
    row_count = _IMPORTANCE_WORK_FRACTION * steps * data.preset.batch_size / (len(columns) or 1)
    rows = rows[: int(np.clip(row_count, *_IMPORTANCE_ROW_RANGE))]
    return compute_permutation_importances(
        engine, network.weights, x[: len(rows)], data.task, data.task.encode_targets(data.targets[rows]),
        data.score_weights[rows], columns, lambda: budget.report_progress(1.0) or time.monotonic() > data.deadline,
    )  # fmt: skip
