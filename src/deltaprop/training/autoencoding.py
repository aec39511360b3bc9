"""Run an autoencoder's steps over data."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from deltaprop.backends import HOST
from deltaprop.backends.device import Buffer
from deltaprop.backends.ops import Array, allocate_aligned_zeros
from deltaprop.formulas.sparsity import KL
from deltaprop.layers import steps
from deltaprop.layers.autoencoder import Autoencoder
from deltaprop.layers.sparse_coding import CUTOFF, FLOOR, MEAN_ACTIVATION
from deltaprop.training.distributed import SINGLE_PROCESS, ProcessGroup
from deltaprop.training.engine import Engine
from deltaprop.training.finiteness import validate_results
from deltaprop.training.samples import Samples

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_LATENTS_PER_BLOCK = 1 << 24


class ReconstructionStatistics(NamedTuple):
    """Statistics of a block of rows, in the units of training."""

    squared_errors: Array  # (rows,)
    activation_counts: Array  # (latents,): the rows on which each is active, or the sum of a sigmoid's values.


def create_target_scaling(mean: Array, scale: float) -> dict[str, Array]:
    """Return the entries of `Engine.scaling` with which a transcoder trains on (y - mean) / scale."""
    values = {"target_shift": mean, "target_scale": scale, "target_factor": 1 / scale}
    vectors = {name: np.full(len(mean), value, np.float64) for name, value in values.items()}
    for vector in vectors.values():
        vector.flags.writeable = False
    return vectors


@dataclass(frozen=True)
class AutoencoderEngine(Engine):
    net: Autoencoder

    @cached_property
    def block_rows(self) -> int:
        """A sparse code's z is read once, so its blocks need only enough rows to amortise reading the encoder."""
        if isinstance(self.net.sparsity, KL):
            return super().block_rows
        return min(max(1 << (_LATENTS_PER_BLOCK // self.net.sizes[1]).bit_length() >> 1, 256), 2048)

    def _create_latent_row(self, name: str, value: float = 0) -> dict[str, Array]:
        row = allocate_aligned_zeros(self.net.latent_row.end, self.net.dtype)
        row[: self.net.sizes[1]] = value
        return {name: row}

    def predict(self, parameters: Mapping[str, Buffer], samples: Samples, layer: int = -1) -> Array:
        """The last layer's outputs include the skip term."""
        if not self.net.skip_connection or layer not in (-1, 1):
            return super().predict(parameters, samples, layer)
        outputs = self.allocate_rows(len(samples), self.net.sizes[-1])
        self.run_batches(steps.transcode, (), samples, parameters, {"outputs": outputs})
        return validate_results(self.net, parameters, outputs, "output", self.device)

    def sum_gradients(
        self, parameters: Mapping[str, Array], samples: Samples, *options: Any
    ) -> tuple[Array, dict[str, Array]]:
        """KL needs ρ̂ before BP2, which takes a pass of its own."""
        if isinstance(self.net.sparsity, KL) and MEAN_ACTIVATION not in parameters:
            mean = self._compute_mean_activation(parameters, samples, None, len(samples), SINGLE_PROCESS)
            parameters = {**parameters, **mean}
        return super().sum_gradients(parameters, samples, *options)

    def compute_batch_statistics(
        self, parameters: Mapping[str, Array], samples: Samples, batch: Array, group: ProcessGroup
    ) -> dict[str, Array]:
        """Return KL's mean activations, or BatchTopK's threshold."""
        sparsity, shard = self.net.sparsity, batch[group.get_shard(len(batch))]
        if isinstance(sparsity, KL):
            return self._compute_mean_activation(parameters, samples, shard, len(batch), group)
        if not (sparsity.is_batch_level and sparsity.k):
            return {}
        # The cutoff among each row's top 2k is no higher than the true one. Few rows have more than those above it.
        kept_count, z = sparsity.k * len(batch), self._select_top_k(parameters, samples, shard, 0, 2 * sparsity.k)
        lower_bound, _ = _find_values_around_threshold(z.ravel(), kept_count, group)
        is_saturated = z.min(axis=1) > lower_bound
        remaining_z = self._select_top_k(parameters, samples, shard[is_saturated], lower_bound / 2, self.net.sizes[1])
        cutoff, last_kept = _find_values_around_threshold(
            np.append(z[~is_saturated], remaining_z[remaining_z > 0]), kept_count, group
        )
        # The next pass may round z differently, so its floor is midway between the two.
        return self._create_latent_row(CUTOFF, cutoff) | self._create_latent_row(FLOOR, (cutoff + last_kept) / 2)

    def _compute_mean_activation(
        self,
        parameters: Mapping[str, Array],
        samples: Samples,
        shard: Array | None,
        row_count: int,
        group: ProcessGroup,
    ) -> dict[str, Array]:
        mean = self._create_latent_row(MEAN_ACTIVATION)
        self.run_batches(steps.sum_latents, (), samples, {**parameters, **mean}, {}, order=shard)
        group.all_reduce_sum(HOST, mean[MEAN_ACTIVATION])
        mean[MEAN_ACTIVATION] /= row_count
        return mean

    def _select_top_k(
        self, parameters: Mapping[str, Array], samples: Samples, rows: Array, floor: float, k: int
    ) -> Array:
        """Return each row's k largest z above `floor`, padded with zeros."""
        z = np.zeros((len(rows), min(k, self.net.sizes[1])), self.net.dtype)
        arrays = {**parameters, **self._create_latent_row(FLOOR, floor)}
        self.run_batches(steps.select_top_scores, (z.shape[1],), samples, arrays, {"values": z}, order=rows)
        return z

    def compute_costs(self, parameters: Mapping[str, Array], samples: Samples) -> Array:
        return self.sum_gradients(parameters, samples)[0][:, 0]

    def compute_statistics(self, parameters: Mapping[str, Array], samples: Samples) -> ReconstructionStatistics:
        costs, counts = self.allocate_rows(len(samples), 1), self._create_latent_row("activation_counts")
        self.run_batches(steps.reconstruct, (), samples, {**parameters, **counts}, {"costs": costs})
        return ReconstructionStatistics(
            2 * costs[:, 0].astype(np.float64), counts["activation_counts"][: self.net.sizes[1]]
        )

    def iter_sparse_codes(self, parameters: Mapping[str, Array], blocks: Iterable[Samples]) -> Iterator["csr_array"]:
        """Yield the sparse latents of at most `block_rows` rows at a time."""
        from scipy.sparse import csr_array

        sparsity, latents = self.net.sparsity, self.net.sizes[1]
        assert not isinstance(sparsity, KL)
        buffers = self.allocate_rows(
            2, self.block_rows, latents if sparsity.is_batch_level or not sparsity.k else sparsity.k
        )
        for samples in blocks:
            for start in range(0, len(samples), self.block_rows):
                part = Samples(samples.x[start : start + self.block_rows], prefix=samples.prefix)
                counts, (values, columns) = self.allocate_rows(len(part), 1), buffers[:, : len(part)]
                self.run_batches(
                    steps.encode, (), part, parameters, {"counts": counts, "values": values, "columns": columns}
                )
                is_active = np.arange(int(counts.max())) < counts
                entries = (matrix[:, : is_active.shape[1]][is_active] for matrix in (values, columns))
                starts = np.append(0, counts.cumsum(dtype=np.int64)).astype(np.int32)
                yield csr_array((next(entries), next(entries).astype(np.int32), starts), (len(part), latents))


def _find_values_around_threshold(z: Array, kept_count: int, group: ProcessGroup) -> tuple[float, float]:
    """Return the largest z of all ranks that is not kept, and the smallest that is, or 0 if there are too few."""

    def select_largest(values: Array) -> Array:
        return np.partition(values, -kept_count - 1)[-kept_count - 1 :] if len(values) > kept_count else values

    largest = select_largest(np.concatenate([*group.all_gather(select_largest(z)), np.zeros(kept_count + 1, z.dtype)]))
    return float(largest[0]), float(largest[1:].min())
