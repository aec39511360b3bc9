"""Open and check the data, weights and outputs of an autoencoder or a transcoder."""

import math
import os
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from deltaprop.backends.ops import Array
from deltaprop.estimators.autoencoder.weights import DataScaling, DictionaryWeights, Scaling
from deltaprop.estimators.checks import warn_caller
from deltaprop.files.activations import Activations
from deltaprop.files.tensors import convert_to_array, upcast_bfloat16
from deltaprop.training.samples import Samples, to_real_array
from deltaprop.training.state import TrainableModel


def open_activations(X: Any, y: Any = None) -> Activations:
    if not isinstance(X, Activations):
        return Activations(X, targets=y)
    return X if y is None else X.attach_targets(y)


def create_samples(data: Activations, rows: Array, with_targets: bool) -> Samples:
    """Wrap `rows`, which were read from `data`, without a copy."""
    if not data.target_width:
        return Samples(rows)
    x, y = data.split_rows(rows)
    return Samples(x, y if with_targets else None)


def warn_if_target_matrix(X: Any, y: Any) -> None:
    """Warn if `y` looks like a transcoder's targets. A `Pipeline` passes its labels or target vector to every step."""
    if y is not None and y is not X and _is_target_matrix(y):
        warn_caller("y is ignored: a SparseAutoencoder reconstructs X. To learn a mapping to y, use Transcoder.")


def _is_target_matrix(y: Any) -> bool:
    if isinstance(y, Activations | str | os.PathLike):
        return True
    try:
        targets = upcast_bfloat16(convert_to_array("y", y))
    except (TypeError, ValueError):  # String labels, or a sparse indicator matrix.
        return False
    is_float_matrix = targets.dtype.kind == "f" and targets.ndim > 1 and targets.shape[-1] > 1
    return is_float_matrix and bool(((targets != 0) & (targets != 1)).any())  # One-hot rows are class labels.


def validate_magnitude(samples: Samples, model: TrainableModel) -> Samples:
    """Return `samples`, or raise if a row's squared norm could overflow. A top-k selection would discard the NaN."""
    dtype, scaling = model.engine.net.dtype, DataScaling.from_model(model)
    _validate_row_magnitude("X", np.asarray(samples.x), scaling.inputs, dtype)
    if samples.y is not None:
        _validate_row_magnitude("y", samples.y, scaling.outputs, dtype)
    return samples


def _validate_row_magnitude(name: str, rows: Array, scaling: Scaling, dtype: np.dtype[Any]) -> None:
    scaled_limit = math.sqrt(float(np.finfo(dtype).max) / rows.shape[1]) / 2
    limit = scaled_limit * scaling.scale + float(np.abs(scaling.mean).max())
    dtype_maximum = float(np.finfo(rows.dtype).max) if rows.dtype.kind == "f" else 2.0 ** (8 * rows.itemsize)
    if dtype_maximum > limit and max(float(rows.max()), -float(rows.min())) > limit:
        row, column = np.unravel_index(np.abs(rows).argmax(), rows.shape)
        raise ValueError(
            f"{name} has {rows[row, column]:g} in column {column}, which is too large: "
            f"this model's {dtype} arithmetic can overflow above {limit:.2g}."
        )


def validate_weights(arrays: Sequence[ArrayLike | None], dtype: np.dtype[Any], has_targets: bool) -> DictionaryWeights:
    """Convert the arguments of `from_weights`. Only the threshold and the skip weights may be None."""
    encoder, encoder_bias, components, decoder_bias = (
        to_real_array(name, array)
        for name, array in zip(DictionaryWeights._fields[:4], cast(Any, arrays), strict=False)
    )
    if encoder.ndim != 2 or not encoder.size:
        raise ValueError(f"encoder must have the shape (latents, width), not {encoder.shape}.")
    if has_targets and (components.ndim != 2 or not components.size):
        raise ValueError(f"components must have the shape (latents, output width), not {components.shape}.")
    (latent_count, width), output_width = encoder.shape, (components if has_targets else encoder).shape[1]
    threshold, skip_weights = arrays[4:]
    weights = DictionaryWeights(
        encoder,
        encoder_bias,
        components,
        decoder_bias,
        np.zeros(latent_count) if threshold is None else to_real_array("threshold", threshold),
        None if skip_weights is None else to_real_array("skip_weights", skip_weights),
    )
    shapes = (
        (latent_count, width), (latent_count,), (latent_count, output_width), (output_width,), (latent_count,),
        (output_width, width),
    )  # fmt: skip
    for (name, array), shape in zip(weights._asdict().items(), shapes, strict=True):
        if array is not None and (array.shape != shape or not (abs(array) <= np.finfo(dtype).max).all()):
            raise ValueError(f"{name} must be finite and have shape {shape}. Its shape is {array.shape}.")
    if (weights.threshold < 0).any():
        raise ValueError("threshold must not be negative.")
    return weights


def validate_finite_output(name: str, values: Array) -> None:
    if not np.isfinite(values).all():
        raise ValueError(f"The {name} are not finite: X or the model's weights are too large, and overflowed.")
