"""Validate the model and data arguments of an analysis."""

import numpy as np
from numpy.typing import ArrayLike

from deltaprop.backends.ops import Array
from deltaprop.training.missing_targets import fill_masked_entries
from deltaprop.training.network import Network
from deltaprop.training.samples import to_real_array


def validate_network(name: str, value: object) -> None:
    """Raise ValueError unless `value` is a `Network`. A common mistake is to pass the estimator that wraps one."""
    if not isinstance(value, Network):
        raise ValueError(f"{name} must be a Network, such as an MLP's network_, not a {type(value).__name__}.")


def validate_targets(net: Network, y: ArrayLike) -> Array:
    """Return `y` as an array. If the cost allows missing targets, masked entries become NaN."""
    return to_real_array("y", fill_masked_entries(y) if net.architecture.loss.is_masked else y)


def validate_sample(net: Network, x: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
    """Return one sample as a batch of one row."""
    inputs, targets, size = (
        np.atleast_2d(to_real_array("x", x)),
        validate_targets(net, y),
        net.architecture.loss.target_size,
    )
    if inputs.shape != (1, net.sizes[0]):
        raise ValueError(f"x must be one sample of shape {net.sizes[:1]}, such as x[0], not of shape {np.shape(x)}.")
    if targets.size == 1:
        return inputs, targets.reshape(1)
    if targets.shape not in ((size,), (1, size)):
        raise ValueError(f"y must be one class index or one row of shape {(size,)}, not of shape {targets.shape}.")
    return inputs, targets.reshape(1, -1)
