"""Each column's contribution to each prediction: DeepLIFT averaged over background rows, also called Deep SHAP.

`multipliers.py` decomposes each network's logits. Here the same finite-difference chain rule continues through the
output activation, the blend, the calibration and the mean of the members. An array of pairs is (rows, background
rows, outputs).
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import scipy

from deltaprop.backends.ops import Array
from deltaprop.backends.parallelism import resolve_thread_count
from deltaprop.estimators.tabular.background import BACKGROUND_ROW_COUNT
from deltaprop.estimators.tabular.blending import blend_outputs
from deltaprop.estimators.tabular.calibration import MIN_PROBABILITY
from deltaprop.estimators.tabular.columns import Ignored
from deltaprop.estimators.tabular.cross_attribution import CrossAttribution, build_cross_mask, list_cross_indices
from deltaprop.estimators.tabular.encoding import Encoding
from deltaprop.estimators.tabular.ensemble import Ensemble
from deltaprop.estimators.tabular.multipliers import NetworkExplainer
from deltaprop.estimators.tabular.tasks import ClassificationTask, RegressionTask
from deltaprop.formulas.activations import Identity

_CELLS_PER_BLOCK = 1 << 19

type ParsedRows = tuple[Sequence[Array], int]
"""The result of `Encoding.read_values`, and the row count."""


class _Linearization(NamedTuple):
    """The map from the networks' logits to the explained outputs, between each row and each background row.

    Attributes:
        baseline: The mean explained outputs of the background rows.
        logit_indices: The logits on which they depend.
        compute_slopes: Maps a member, a network of it and a logit to the pairs' slopes of the explained outputs.
    """

    baseline: Array
    logit_indices: Sequence[int]
    compute_slopes: Callable[[int, int, int], Array]


def compute_contributions(
    ensemble: Ensemble, rows: ParsedRows, background: ParsedRows, device: str, n_jobs: int | None
) -> Array:
    """Return the result of `predict_contributions`."""
    (values, row_count), total = background, np.zeros(())
    for start in range(0, row_count, BACKGROUND_ROW_COUNT):
        chunk_size = min(BACKGROUND_ROW_COUNT, row_count - start)
        chunk = [column[start : start + chunk_size] for column in values], chunk_size
        total = total + chunk_size / row_count * _explain_rows(ensemble, rows, chunk, device, n_jobs)
    return total


def _explain_rows(
    ensemble: Ensemble, rows: ParsedRows, background: ParsedRows, device: str, n_jobs: int | None
) -> Array:
    (values, row_count), (background_values, background_count) = rows, background
    task, encoding, cross_mask = ensemble.task, ensemble.encoding, build_cross_mask(ensemble.encoding)
    explainers = [
        [NetworkExplainer(ensemble.get_engine(name, device, 1), weights, x, cross_mask) for name, weights in networks]
        for (networks, _), x in zip(ensemble.members, ensemble.build_member_inputs(*background), strict=True)
    ]
    background_logits = np.array([[e.background_logits for e in member] for member in explainers], float)
    column_indices = np.flatnonzero([not isinstance(column, Ignored) for column in encoding.columns])
    owners, network_count = _build_owner_matrix(encoding, column_indices, cross_mask), sum(map(len, explainers))
    pair_cells = encoding.width + task.output_count * network_count
    block_size = _CELLS_PER_BLOCK // max(background_count * pair_cells, task.output_count * encoding.width) or 1
    thread_count = resolve_thread_count(n_jobs) if device == "cpu" else 1
    block_size = min(block_size, -(-row_count // thread_count))

    def explain_block(start: int) -> Array:
        block = [column[start : start + block_size] for column in values]
        inputs = ensemble.build_member_inputs(block, min(block_size, row_count - start))
        logits = np.array([[e.compute_logits(x) for e in m] for m, x in zip(explainers, inputs, strict=True)], float)
        pairs = logits[:, :, :, None], background_logits[:, :, None]
        if isinstance(task, ClassificationTask):
            linearization = _linearize_classifier(task, ensemble.blend_weights, *pairs)
        else:
            linearization = _linearize_regressor(task, ensemble.blend_weights, *pairs)
        by_input = np.zeros((inputs.shape[1], len(linearization.baseline), encoding.width))
        by_column = np.zeros((*by_input.shape[:2], len(encoding.columns)))
        crosses = [CrossAttribution(encoding, i, block, background_values) for i in list_cross_indices(encoding)]
        for j in linearization.logit_indices:
            direction = (np.arange(task.output_count) == j).astype(np.float32)
            direction[0] -= isinstance(task, ClassificationTask)  # A softmax depends only on differences of logits.
            for m, n in np.ndindex(logits.shape[:2]):
                slopes = linearization.compute_slopes(m, n, j).astype(np.float32).swapaxes(1, 2)
                terms = explainers[m][n].decompose_logit(inputs[m], direction)
                by_input += slopes @ terms
                for cross in crosses:
                    table = ensemble.members[m].target_encodings[cross.table_index]
                    cross_terms = cross.decompose_terms(table, terms[..., cross.inputs])
                    by_column[..., column_indices[cross.columns]] += slopes @ cross_terms
        by_column += (by_input.reshape(-1, encoding.width) @ owners).reshape(by_column.shape)
        baseline = np.broadcast_to(linearization.baseline[:, None], (*by_input.shape[:2], 1))
        return np.concatenate([by_column / background_count, baseline], axis=2)

    with ThreadPoolExecutor(thread_count, "deltaprop-block") as pool:
        contributions = np.concatenate(list(pool.map(explain_block, range(0, row_count, block_size))))
    is_vector = task.output_count == 2 if isinstance(task, ClassificationTask) else task.is_vector
    return contributions[:, 0] if is_vector else contributions


def _build_owner_matrix(encoding: Encoding, column_indices: Array, cross_mask: Array) -> scipy.sparse.csr_array:
    """Return (inputs, columns), with a 1 for the column of each input outside `cross_mask`."""
    inputs = np.concatenate([np.empty(0, np.intp), *encoding.inputs_by_column])
    coordinates = inputs, column_indices.repeat(list(map(len, encoding.inputs_by_column)))
    return scipy.sparse.csr_array((1.0 - cross_mask[inputs], coordinates), (encoding.width, len(encoding.columns)))


def _linearize_regressor(
    task: RegressionTask, blend_weights: Sequence[float], logits: Array, background_logits: Array
) -> _Linearization:
    """`logits` is (members, networks, rows, 1, outputs), and `background_logits` has the 1 in place of the rows."""
    point_indices = range(task.output_count)[task.point_outputs]
    pair = logits[..., task.point_outputs], background_logits[..., task.point_outputs]
    is_linear = isinstance(task.output, Identity)
    outputs = pair if is_linear else map(np.exp, pair)
    unclipped = [task.mean + task.scale * blend_outputs(each.mean(axis=0), blend_weights) for each in outputs]
    clipped = [each.clip(task.lower_bound, task.upper_bound) for each in unclipped]
    difference = np.subtract(*unclipped)
    slopes = np.divide(np.subtract(*clipped), difference, out=np.ones_like(difference), where=difference != 0)
    slopes *= task.scale / len(logits)

    def compute_slopes(m: int, n: int, j: int) -> Array:
        output_slopes = 1.0 if is_linear else _compute_exp_slopes(pair[0][m, n], pair[1][m, n])
        return np.asarray(slopes * output_slopes * blend_weights[n] * (np.array(point_indices) == j))

    return _Linearization(clipped[1][0].mean(axis=0), point_indices, compute_slopes)


def _linearize_classifier(
    task: ClassificationTask, blend_weights: Sequence[float], logits: Array, background_logits: Array
) -> _Linearization:
    """The explained outputs are the log-probabilities, or with two classes the log-odds of the second."""

    def compute_stages(logits: Array) -> tuple[Array, Array, Array, Array]:
        """Return the log-probabilities of the networks, of their blends, of the calibrated members and of the mean."""
        networks = scipy.special.log_softmax(logits, axis=-1)
        blends = np.log(blend_outputs(np.exp(networks).swapaxes(0, 1), blend_weights).clip(MIN_PROBABILITY))
        members = scipy.special.log_softmax(task.inverse_temperature * blends + task.biases, axis=-1)
        return networks, blends, members, np.log(np.exp(members).mean(axis=0))

    def select_explained(log_probabilities: Array) -> Array:
        return np.diff(log_probabilities) if task.output_count == 2 else log_probabilities

    background_stages = compute_stages(background_logits)
    networks, blends, members, mean = map(_compute_exp_slopes, compute_stages(logits), background_stages)

    def compute_slopes(m: int, n: int, j: int) -> Array:
        slopes = blend_weights[n] * _propagate_softmax(networks[m, n], np.arange(task.output_count) == j)
        slopes = _propagate_softmax(members[m], task.inverse_temperature * slopes / blends[m])
        return select_explained(slopes / (len(logits) * mean))

    baseline = select_explained(background_stages[-1][0]).mean(axis=0)
    return _Linearization(baseline, range(1, task.output_count), compute_slopes)


def _compute_exp_slopes(first: Array, second: Array) -> Array:
    """Return (exp(first) - exp(second)) / (first - second), without cancellation."""
    return np.asarray(np.exp(np.maximum(first, second)) * scipy.special.exprel(-np.abs(first - second)))


def _propagate_softmax(exp_slopes: Array, logit_differences: Array) -> Array:
    """Return Δp = s ⊙ (Δz - Σ s Δz / Σ s), where s = Δp / Δ(log p). It follows from Σ Δp = 0."""
    products = exp_slopes * logit_differences
    log_normalizer = np.einsum("...j->...", products) / np.einsum("...j->...", exp_slopes)
    return np.asarray(products - exp_slopes * log_normalizer[..., None])
