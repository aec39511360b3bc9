"""Convert between raw weights, which apply to the user's data, and the parameters of training.

Training uses (x - mean) / scale, for the inputs and for the outputs. Except under KL, latents are returned multiplied
by the outputs' scale, so the decoder's rows have unit norm in both forms.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.autoencoder.outliers import OutlierBoundary
from deltaprop.formulas.sparsity import KL
from deltaprop.layers.autoencoder import Autoencoder
from deltaprop.training.arguments import create_input_scaling
from deltaprop.training.autoencoding import create_target_scaling
from deltaprop.training.state import TrainableModel

_SAMPLE_WEIGHT = 0.9  # Below 1, so that adding a sampled direction never cancels a unit vector.


class DictionaryWeights(NamedTuple):
    encoder: Array  # (latents, width)
    encoder_bias: Array
    components: Array  # (latents, output width)
    decoder_bias: Array
    threshold: Array
    skip_weights: Array | None  # (output width, width)


class Scaling(NamedTuple):
    mean: Array
    scale: float

    @classmethod
    def from_rows(cls, name: str, rows: Array) -> "Scaling":
        """Return the scaling that gives the non-outlier rows column means of 0 and an average variance of 1."""
        if (magnitude := float(np.abs(rows).max())) > math.sqrt(float(np.finfo(np.float64).max) / rows.size) / 2:
            raise ValueError(
                f"{name} has a value of magnitude {magnitude:g}, which is too large: its variance overflows."
            )
        center, radius = OutlierBoundary.from_rows(rows)
        rows = rows - center  # Identical rows become zeros. Subtracting their rounded mean would leave noise.
        inliers = rows[np.linalg.norm(rows, axis=1) <= radius]
        return cls(center + inliers.mean(axis=0), math.sqrt(inliers.var(axis=0).mean()) or 1.0)

    def unscale_rows(self, rows: Array) -> None:
        """Convert `rows` to the units of the data, in place. They may overflow."""
        with np.errstate(over="ignore", invalid="ignore"):
            rows *= self.scale
            rows += self.mean.astype(rows.dtype)


class DataScaling(NamedTuple):
    """An autoencoder's outputs have the scaling of its inputs."""

    inputs: Scaling
    outputs: Scaling

    @classmethod
    def create_identity(cls, net: Autoencoder) -> "DataScaling":
        return cls(Scaling(np.zeros(net.sizes[0]), 1.0), Scaling(np.zeros(net.sizes[2]), 1.0))

    @classmethod
    def from_model(cls, model: TrainableModel) -> "DataScaling":
        vectors = model.engine.scaling
        prefixes = "input", "target" if "target_shift" in vectors else "input"
        return cls(*(Scaling(vectors[f"{p}_shift"], float(vectors[f"{p}_scale"][0])) for p in prefixes))

    @classmethod
    def from_arrays(cls, net: Autoencoder, arrays: Mapping[str, Array]) -> "DataScaling":
        """Invert `to_arrays`."""
        prefixes = "input", "target" if net.has_targets else "input"
        scaling = cls(*(Scaling(arrays[f"{p}_mean"], float(arrays[f"{p}_scale"][0])) for p in prefixes))
        mean, scale = scaling.outputs
        if net.has_targets and not (mean.shape == net.sizes[2:] and np.isfinite(mean).all() and 0 < scale < math.inf):
            raise ValueError(f"The model is corrupt: it needs {net.sizes[2]} finite target means and a positive scale.")
        return scaling

    def to_arrays(self, net: Autoencoder) -> dict[str, Array]:
        """Return the arrays of a model file."""
        arrays: dict[str, Array] = {}
        for prefix, (mean, scale) in zip(("input", "target") if net.has_targets else ("input",), self, strict=False):
            arrays |= {f"{prefix}_mean": mean, f"{prefix}_scale": np.array([scale])}
        return arrays

    def create_vectors(self, net: Autoencoder) -> dict[str, Array]:
        """Return the `scaling` of an engine."""
        vectors = create_input_scaling(self.inputs.mean, self.inputs.scale, net)
        return vectors | create_target_scaling(*self.outputs) if net.has_targets else vectors

    def get_latent_scale(self, net: Autoencoder) -> float:
        return 1.0 if isinstance(net.sparsity, KL) else self.outputs.scale

    def compute_output_offset(self, skip_weights: Array | None) -> Array:
        """Return the raw decoder bias minus the scaled one times the outputs' scale. `skip_weights` are raw."""
        return self.outputs.mean - (0 if skip_weights is None else _multiply_vector(skip_weights, self.inputs.mean))


def create_initial_parameters(
    net: Autoencoder, rng: np.random.Generator, centered_rows: tuple[Array, Array] | None = None
) -> dict[str, Array]:
    """With `centered_rows`, a sample of (inputs, targets), each latent starts about halfway toward one of its rows."""
    arrays, (width, latent_count, output_width) = net.allocate_parameters(), net.sizes
    views = {parameter.name: parameter.view(arrays) for parameter in net.parameters}
    if isinstance(net.sparsity, KL):
        bound = math.sqrt(6 / (width + latent_count + 1))  # Glorot-uniform, as in the UFLDL tutorial.
        for name in ("weights.0", "weights.1"):
            views[name][...] = rng.uniform(-bound, bound, views[name].shape)
        return arrays
    views["weights.0"][...] = directions = _draw_unit_rows(rng, (latent_count, width), net.dtype)
    views["weights.1"].T[...] = directions if output_width == width else _draw_unit_rows(rng, net.sizes[1:], net.dtype)
    if centered_rows:
        order = rng.permutation(len(centered_rows[0]))
        for matrix, rows in zip((views["weights.0"], views["weights.1"].T), centered_rows, strict=True):
            _rotate_toward_rows(matrix, rows[order])
    views["weights.0"] *= net.sparsity.initial_gain
    views["biases.0"][...], views["thresholds"][...] = net.sparsity.initial_bias, net.sparsity.initial_threshold
    return arrays


def _rotate_toward_rows(directions: Array, rows: Array) -> None:
    """Change the unit rows of `directions` in place. `rows` are reused if there are fewer of them."""
    norms = _compute_row_norms(rows)
    pulls = (_SAMPLE_WEIGHT * rows / np.where(norms > 0, norms, 1)).astype(directions.dtype)
    for start in range(0, len(directions), len(pulls)):
        block = directions[start : start + len(pulls)]
        block += pulls[: len(block)]
        block /= _compute_row_norms(block)


def _draw_unit_rows(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    rows = rng.random(shape, np.float32).astype(dtype, copy=False)
    rows -= 0.5
    rows /= _compute_row_norms(rows)
    return rows


def compute_raw_weights(net: Autoencoder, arrays: dict[str, Array], scaling: DataScaling) -> DictionaryWeights:
    views = {parameter.name: parameter.view(arrays) for parameter in net.parameters}
    (inputs, outputs), latent_scale, encoder = scaling, scaling.get_latent_scale(net), views["weights.0"]
    bias = views["biases.0"] - _multiply_vector(encoder, inputs.mean) / inputs.scale
    skip_weights = views["skip_weights"] * (outputs.scale / inputs.scale) if net.skip_connection else None
    weights = (
        encoder * (latent_scale / inputs.scale),
        bias * latent_scale,
        views["weights.1"].T * (outputs.scale / latent_scale),
        views["biases.1"] * outputs.scale + scaling.compute_output_offset(skip_weights),
        np.maximum(views.get("thresholds", 0 * views["biases.0"]), 0) * latent_scale,
        skip_weights,
    )
    return DictionaryWeights._make(None if array is None else _make_read_only(array, net.dtype) for array in weights)


def convert_to_parameters(net: Autoencoder, weights: DictionaryWeights, scaling: DataScaling) -> dict[str, Array]:
    """Invert `compute_raw_weights`."""
    arrays, (inputs, outputs), latent_scale = net.allocate_parameters(), scaling, scaling.get_latent_scale(net)
    values = {
        "weights.0": weights.encoder * (inputs.scale / latent_scale),
        "biases.0": (weights.encoder_bias + _multiply_vector(weights.encoder, inputs.mean)) / latent_scale,
        "weights.1": weights.components.T * (latent_scale / outputs.scale),
        "biases.1": (weights.decoder_bias - scaling.compute_output_offset(weights.skip_weights)) / outputs.scale,
        "thresholds": weights.threshold / latent_scale,
    }
    if weights.skip_weights is not None:
        values["skip_weights"] = weights.skip_weights * (inputs.scale / outputs.scale)
    for name in values.keys() & net.parameters_by_name.keys():
        net.parameters_by_name[name].view(arrays)[...] = values[name]
    return arrays


def normalize_components(weights: DictionaryWeights) -> DictionaryWeights:
    """Fold each component's norm into its latent. A zero component becomes a unit vector of an inactive latent."""
    norms = _compute_row_norms(weights.components)
    components = np.where(norms > 0, weights.components, 1)
    return weights._replace(
        encoder=weights.encoder * norms,
        encoder_bias=weights.encoder_bias * norms[:, 0],
        components=components / _compute_row_norms(components),
        threshold=weights.threshold * norms[:, 0],
    )


def _multiply_vector(matrix: Array, vector: Array) -> Array:
    """Accumulate in float64, without a float64 copy of `matrix`."""
    return np.asarray(np.einsum("ij,j", matrix, vector, dtype=np.float64))


def _compute_row_norms(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows)))[:, None]


def _make_read_only(array: Array, dtype: np.dtype[Any]) -> Array:
    array = np.ascontiguousarray(array, dtype)
    array.flags.writeable = False
    return array
