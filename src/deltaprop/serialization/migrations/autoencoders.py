"""Migrations of a sparse autoencoder."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def migrate_version_1(config: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> None:
    """Convert `config` and `arrays` to version 2 in place."""
    config |= {"activation_settings": {}, "cursor": config.pop("position")}
    config["sparsity"]["type"] = config["sparsity"].pop("kind")
    config["parameters"] = config["parameters"] | {"load_balancing": 0.0}  # A checkpoint resumes as it was trained.
    if config["sparsity"]["type"] in ("TopK", "BatchTopK"):
        for name in [name for name in arrays if name.startswith("thresholds")]:  # With its optimizer moments.
            arrays[name.replace("thresholds", "selection_offsets")] = np.zeros_like(arrays[name])
    for name in [name for name in arrays if name.startswith("log.")]:
        arrays[name.replace("log.", "history.")] = arrays.pop(name)
