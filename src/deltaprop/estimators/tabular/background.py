"""The background of per-row explanations: a few synthetic rows that are distributed like the training rows."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.categories import MIN_ROWS_TO_STORE
from deltaprop.estimators.tabular.columns import Number
from deltaprop.estimators.tabular.ensemble import Ensemble

BACKGROUND_ROW_COUNT = 32  # A power of two.
_SAMPLE_ROW_COUNT, _MAX_CLUSTERED_INPUTS, _POWER_ITERATIONS = 1024, 256, 4


def synthesize_background(values: Sequence[Array], x: Array, weights: Array) -> Array:
    """Return (used columns, `BACKGROUND_ROW_COUNT`), from the training rows' `values`, inputs and weights.

    Each row combines values from one cluster of similar rows. That keeps the main correlations between columns, and
    keeps whole training rows out of the model file. A column's quantiles within the clusters are stratified, so its
    distribution is closer to that of the table than a random sample's.
    """
    rng, cumulative_weights = np.random.default_rng(0), weights.cumsum()
    positions = (np.arange(_SAMPLE_ROW_COUNT) + rng.random(_SAMPLE_ROW_COUNT)) / _SAMPLE_ROW_COUNT
    rows = cumulative_weights.searchsorted(positions * cumulative_weights[-1])
    max_cluster_count = min(len(np.unique(rows)) // MIN_ROWS_TO_STORE or 1, BACKGROUND_ROW_COUNT)
    points = x[np.ix_(rows, rng.permutation(x.shape[1])[:_MAX_CLUSTERED_INPUTS])]
    clusters = rows[_bisect_points(points, max_cluster_count.bit_length() - 1, rng)]
    candidates = clusters.repeat(BACKGROUND_ROW_COUNT // len(clusters), axis=0)  # (background rows, cluster size)
    indices, background = np.arange(BACKGROUND_ROW_COUNT), np.zeros((len(values), BACKGROUND_ROW_COUNT))
    strata = rng.permuted(np.broadcast_to(indices, background.shape), axis=1)
    ranks = ((strata + rng.random(background.shape)) / BACKGROUND_ROW_COUNT * candidates.shape[1]).astype(np.intp)
    for column, column_ranks, result in zip(values, ranks, background, strict=True):
        if column.ndim == 1:  # The background of free text is the empty text.
            result[:] = np.sort(column[candidates])[indices, column_ranks]
    return background


def get_background_values(ensemble: Ensemble) -> tuple[list[Array], int]:
    """Return the background as `Encoding.read_values` would, and its row count.

    A version-1 model has no background, and gets one row of medians and most frequent categories.
    """
    used, background = ensemble.encoding.used, ensemble.background
    if background is None:
        scales = [column.scales[0] if isinstance(column, Number) else None for column in used]
        background = np.array([scale.median if scale else 0.0 for scale in scales]).reshape(-1, 1)
    values = [v if isinstance(c, Number) else v.astype(np.intp) for c, v in zip(used, background, strict=True)]
    tables = ensemble.members[0].target_encodings
    for index, table in zip(reversed(ensemble.encoding.bags), reversed(tables), strict=False):
        values[index] = csr_array((background.shape[1], len(table)), dtype=np.float32)
    return values, background.shape[1]


def _bisect_points(points: Array, depth: int, rng: np.random.Generator) -> Array:
    """Return (2^depth, cluster size) row indices, by halving each cluster along its first principal component."""
    clusters = np.arange(len(points))[None]
    for _ in range(depth):
        centered = points[clusters] - points[clusters].mean(axis=1, keepdims=True)
        scores = rng.standard_normal(clusters.shape, np.float32)
        for _ in range(_POWER_ITERATIONS):
            scores = np.einsum("cri,ci->cr", centered, np.einsum("cri,cr->ci", centered, scores))
            scores /= np.abs(scores).max(axis=1, keepdims=True).clip(1e-30)
        clusters = np.take_along_axis(clusters, scores.argsort(axis=1), axis=1).reshape(2 * len(clusters), -1)
    return clusters
