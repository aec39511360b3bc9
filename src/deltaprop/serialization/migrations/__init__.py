"""Convert the stored state of an earlier format version to the current one. docs/model-file.md has the formats."""

from typing import Any

from numpy.typing import NDArray

from deltaprop.serialization.migrations import autoencoders, ensembles, schemas, training

FORMAT_VERSION = 2

_RENAMED_KEYS = {
    "idle": "rows_since_active",
    "rises": "bin_weights",
    "means": "target_encodings",
    "held_out": "validation_indices",
}


def migrate_state(
    model_type: str, config: dict[str, Any], arrays: dict[str, NDArray[Any]], version: int
) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """Return `config` and `arrays`, which were stored in format `version`, in the current format."""
    if version > FORMAT_VERSION:
        raise ValueError(f"Format version {version} is newer than this deltaprop reads ({FORMAT_VERSION}). Upgrade it.")
    if version == 1:
        arrays = {".".join(_RENAMED_KEYS.get(key, key) for key in name.split(".")): a for name, a in arrays.items()}
        if model_type.startswith("tabular_"):
            config |= {"embeddings_per_column": config.pop("curves"), "target_encodings": config.pop("means")}
            ensembles.migrate_version_1(config, arrays)
            schemas.migrate_version_1(config)
        else:
            training.migrate_version_1(config)
        if model_type == "sparse_autoencoder":
            autoencoders.migrate_version_1(config, arrays)
    return config, arrays


def migrate_pickle(model_type: str, pickled: Any) -> dict[str, Any]:
    """Return the result of any version's `__getstate__` in the current layout and format."""
    if not (isinstance(pickled, dict) and pickled.keys() >= {"format_version", "state", "attributes"}):
        defaults = {"format_version": 1, "options": {}, "attributes": {}}
        pickled = defaults | _convert_version_1_pickle(model_type, pickled)
    if not pickled["state"]:
        return dict(pickled)
    config, arrays = pickled["state"]
    return {**pickled, "state": migrate_state(model_type, config, arrays, pickled["format_version"])}


def _convert_version_1_pickle(model_type: str, pickled: Any) -> dict[str, Any]:
    if model_type == "network":
        return {"state": pickled[:2], "options": {"formulas": pickled[2]}}
    if model_type == "sparse_autoencoder":
        return {"attributes": pickled[0], "state": pickled[1]}
    if "_fitted" not in pickled:  # An unfitted tabular model, or an MLP, whose `network_` migrates itself.
        return {"attributes": pickled, "state": None}
    config, arrays = pickled.pop("_fitted")
    config |= {"parameters": {}, "metadata": pickled.pop("metadata"), "has_names": "feature_names_in_" in pickled}
    return {"attributes": pickled, "state": (config, arrays)}
