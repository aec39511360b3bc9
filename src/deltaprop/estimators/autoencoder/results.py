"""An autoencoder's reconstruction metrics, and the top-activating rows of each latent."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.display import DisplayTable, Printable
from deltaprop.estimators.autoencoder.outliers import OutlierBoundary
from deltaprop.estimators.autoencoder.weights import DataScaling
from deltaprop.training.autoencoding import AutoencoderEngine
from deltaprop.training.history import History
from deltaprop.training.samples import Samples
from deltaprop.training.state import TrainableModel


@dataclass(frozen=True, repr=False)
class Reconstruction(Printable):
    """Reconstruction metrics over all rows, in the units of the data. For a transcoder, x stands for the targets.

    Attributes:
        explained_variance: 1 - Σ ‖x̂ - x‖² / Σ ‖x - mean‖², where mean is the vector of column means.
        mse: The mean of (x̂ - x)² over rows and columns.
        firing_rates: For each latent, the fraction of rows on which it is nonzero. Under KL, its mean activation.
        n_rows: The number of rows.
        explained_variance_without_outliers: `explained_variance` of the non-outlier rows, about their own mean.
        n_outlier_rows: The number of rows more than 4 times as far from the column medians as the median row.
    """

    explained_variance: float
    mse: float
    firing_rates: Array
    n_rows: int
    # The defaults apply to a result that was pickled in format version 1.
    explained_variance_without_outliers: float = math.nan
    n_outlier_rows: int | None = None

    @property
    def fvu(self) -> float:
        """The fraction of variance unexplained."""
        return 1 - self.explained_variance

    @property
    def l0(self) -> float:
        """The mean number of active latents per row."""
        return float(self.firing_rates.sum())

    @property
    def dead_fraction(self) -> float:
        """The fraction of latents that are active on no row."""
        return float(np.mean(self.firing_rates == 0))

    def table(self) -> DisplayTable:
        names = "explained_variance", "mse", "l0", "dead_fraction", "explained_variance_without_outliers"
        values, notes = [*(getattr(self, name) for name in names), self.n_outlier_rows], []
        if self.n_outlier_rows:
            notes.append(
                f"Without outlier rows ({self.n_outlier_rows:,} of {self.n_rows:,}), "
                f"the explained variance is {self.explained_variance_without_outliers:.1%}."
            )
        return DisplayTable(f"Reconstruction of {self.n_rows:,} rows", (*names, "outlier_rows"), [values], notes)


@dataclass
class _VarianceAccumulator:
    """Sums over rows. Offsets are from a point near the rows' mean, so the variance loses no precision."""

    offset_sum: Array
    squared_offset_sum: float = 0.0
    squared_error_sum: float = 0.0
    row_count: int = 0

    def add_rows(self, mask: Array, offsets: Array, squared_offsets: Array, squared_errors: Array) -> None:
        self.offset_sum += np.einsum("i,ij", mask.astype(np.float64), offsets)
        self.squared_offset_sum += float(squared_offsets[mask].sum())
        self.squared_error_sum += float(squared_errors[mask].sum())
        self.row_count += int(mask.sum())

    def compute_explained_variance(self) -> float:
        total = self.squared_offset_sum - float(np.square(self.offset_sum).sum()) / self.row_count
        return 1 - self.squared_error_sum / total if total > 0 else float(self.squared_error_sum == 0)


def get_targets(samples: Samples) -> Array:
    return np.asarray(samples.x if samples.y is None else samples.y)


def evaluate_blocks(model: TrainableModel, blocks: Iterable[Samples], boundary: OutlierBoundary) -> Reconstruction:
    """Evaluate in one pass and in bounded memory. `boundary` must be estimated from some of these targets."""
    engine, scale = model.engine, DataScaling.from_model(model).outputs.scale
    assert isinstance(engine, AutoencoderEngine)
    _, latent_count, width = engine.net.sizes
    total, inliers = _VarianceAccumulator(np.zeros(width)), _VarianceAccumulator(np.zeros(width))
    activation_counts = np.zeros(latent_count)
    for samples in blocks:
        statistics = engine.compute_statistics(model.train_state.parameters, samples)
        activation_counts += statistics.activation_counts
        offsets = get_targets(samples) - boundary.center
        squared_offsets, squared_errors = np.einsum("ij,ij->i", offsets, offsets), statistics.squared_errors * scale**2
        total.add_rows(np.ones(len(offsets), bool), offsets, squared_offsets, squared_errors)
        inliers.add_rows(np.sqrt(squared_offsets) <= boundary.radius, offsets, squared_offsets, squared_errors)
    return Reconstruction(
        explained_variance=total.compute_explained_variance(),
        mse=total.squared_error_sum / (total.row_count * width),
        firing_rates=activation_counts / total.row_count,
        n_rows=total.row_count,
        explained_variance_without_outliers=inliers.compute_explained_variance(),
        n_outlier_rows=total.row_count - inliers.row_count,
    )


TrainingLog = History  # Version-1 pickles of `history_` have this class name.


class TopRows(NamedTuple):
    """The top-activating rows of each latent, in descending order of activation.

    Attributes:
        rows: Row indices, (latents, n). Padded with -1 if a latent is active on fewer than n rows.
        values: The activations, (latents, n). Padded with 0.
    """

    rows: Array
    values: Array


def find_top_rows(blocks: Iterable[Any], latent_count: int, n: int) -> TopRows:
    """Return each latent's `n` largest activations in the CSR `blocks`. Ties go to the earlier row."""
    top, row_offset = TopRows(np.full((latent_count, n), -1), np.zeros((latent_count, n))), 0
    for block in blocks:
        entries = block.tocoo()
        is_candidate = entries.data > top.values[entries.col, -1]
        updated_latents = np.unique(entries.col[is_candidate])
        latents = np.append(np.repeat(updated_latents, n), entries.col[is_candidate])
        new_rows = row_offset + entries.row[is_candidate].astype(np.int64)  # SciPy's indices may be int32.
        rows = np.append(top.rows[updated_latents], new_rows)
        values = np.append(top.values[updated_latents], entries.data[is_candidate])
        order = np.lexsort((-values, latents))
        best = order[np.searchsorted(latents[order], updated_latents)[:, None] + np.arange(n)]
        top.rows[updated_latents], top.values[updated_latents] = rows[best], values[best]
        row_offset += block.shape[0]
    return top
