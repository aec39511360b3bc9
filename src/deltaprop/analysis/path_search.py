"""Find the paths through an acyclic graph whose products are largest in magnitude, without enumerating all paths."""

from collections.abc import Mapping

import numpy as np

from deltaprop.backends.ops import Array

SKIPPED = -1
_CANDIDATES_PER_BLOCK = 1 << 20


def find_top_paths(jacobians: Mapping[tuple[int, int], Array], start: int, count: int) -> Array:
    """Return the top `count` paths from unit `start` of the first layer, in descending order.

    `jacobians[s, t][q, n]` is the factor from unit n of layer s to unit q of layer t > s. Each row of the result has
    a unit, or SKIPPED, for each layer from the first to the last. This beam search is exact: it ranks each prefix by
    its best completion, so a pruned prefix is dominated by `count` other paths.
    """
    with np.errstate(divide="ignore"):  # Logarithms, because a long product of small factors underflows.
        edge_scores = {key: np.log(abs(jacobian.T), order="C") for key, jacobian in jacobians.items()}
    suffix_scores = _compute_suffix_scores(edge_scores)
    first, *later = sorted(suffix_scores)
    beams = {first: (np.array([[start]]), np.zeros(1))}  # The prefixes that end in each layer, and their scores.
    for target in later:
        extensions = []
        for source in (source for source in beams if (source, target) in edge_scores):
            (paths, scores), edges = beams[source], edge_scores[source, target]
            parents, units = _select_extensions(edges + suffix_scores[target], paths[:, -1], scores, count)
            skipped = np.full((len(units), target - source - 1), SKIPPED)
            extended = np.column_stack([paths[parents], skipped, units])
            extensions.append((extended, scores[parents] + edges[paths[parents, -1], units]))
        paths, scores = map(np.concatenate, zip(*extensions, strict=True))
        kept = np.argsort(-(scores + suffix_scores[target][paths[:, -1]]), kind="stable")[:count]
        beams[target] = paths[kept], scores[kept]
    return beams[later[-1]][0]


def _compute_suffix_scores(edge_scores: Mapping[tuple[int, int], Array]) -> dict[int, Array]:
    """Return, for each layer's units, the maximum score of any path from there to the end."""
    suffix_scores: dict[int, Array] = {}
    for source, target in sorted(edge_scores, reverse=True):
        edges = edge_scores[source, target]
        best = (edges + suffix_scores.setdefault(target, np.zeros(edges.shape[1]))).max(axis=1)
        suffix_scores[source] = np.maximum(best, suffix_scores.get(source, -np.inf))
    return suffix_scores


def _select_extensions(edge_bounds: Array, last_units: Array, scores: Array, count: int) -> tuple[Array, Array]:
    """Return the prefix indices and next units of the `count` best one-unit extensions."""
    width = edge_bounds.shape[1]
    block_size = max(1, _CANDIDATES_PER_BLOCK // width)
    indices, bounds = np.empty(0, np.intp), np.empty(0)
    for start in range(0, len(last_units), block_size):
        rows = slice(start, start + block_size)
        candidates = (scores[rows, None] + edge_bounds[last_units[rows]]).ravel()
        selected = np.flatnonzero(candidates > bounds.min()) if len(bounds) == count else np.arange(len(candidates))
        indices, bounds = np.append(indices, start * width + selected), np.append(bounds, candidates[selected])
        if len(bounds) > count:
            kept = np.sort(np.argpartition(-bounds, count)[:count])
            indices, bounds = indices[kept], bounds[kept]
    return indices // width, indices % width
