"""Select the workflow for a model, without importing scikit-learn."""

from pathlib import Path
from typing import Any

from deltaprop.exchange.loading import load
from deltaprop.training.network import Network

_FAMILY_BY_ATTRIBUTE = {"network_": "network", "summary_": "tabular", "history_": "autoencoder"}


def get_model_family(model: Any) -> str:
    """Return "network", "tabular" or "autoencoder"."""
    if isinstance(model, Network):
        return "network"
    for attribute, family in _FAMILY_BY_ATTRIBUTE.items():
        if hasattr(model, attribute):
            return family
    raise ValueError(
        f"model must be a Network or a fitted deltaprop estimator, and this {type(model).__name__} is not."
    )


def load_model(path: Path, **device_options: Any) -> tuple[Any, str]:
    """Return the model and its family. An MLP estimator is replaced by its network."""
    model = load(path, **device_options)
    return getattr(model, "network_", model), get_model_family(model)
