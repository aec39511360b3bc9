"""The layout that other libraries' formats have in common: a directory with a JSON config and a file of weights."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from deltaprop.files.atomic import open_atomic
from deltaprop.files.tensors import convert_to_array, map_tensors, upcast_bfloat16
from deltaprop.formulas.sparsity import SparseActivation, TopK

CONFIG_FILENAME = "cfg.json"
RUN_CONFIG_FILENAME = "config.json"
WEIGHTS_FILENAMES = {
    "saelens": "sae_weights.safetensors",
    "sparsify": "sae.safetensors",
    "gemma_scope": "params.npz",
    "gemma_scope_2": "params.safetensors",
}
EXTENSION_KEY = "deltaprop"
"""The entry of `cfg.json` for values that only deltaprop reads."""


def detect_formats(directory: Path) -> list[str]:
    return [name for name, filename in WEIGHTS_FILENAMES.items() if (directory / filename).exists()]


def write_directory(
    directory: Path, format_name: str, config: Mapping[str, Any], tensors: Mapping[str, NDArray[Any]]
) -> None:
    """Write the configuration and the weights. Neither file is replaced until both are written."""
    if other_formats := set(detect_formats(directory)) - {format_name}:
        raise ValueError(
            f"{directory} contains a {other_formats.pop()} model, whose {CONFIG_FILENAME} would be overwritten. "
            "Choose another directory."
        )
    if overflowing := [name for name, tensor in tensors.items() if not abs(tensor).max() <= np.finfo(np.float32).max]:
        raise ValueError(f"The tensor {overflowing[0]!r} overflows float32, the dtype of a {format_name} export.")
    config_bytes = json.dumps(config, indent=2).encode()
    weights = safetensors.numpy.save({name: np.ascontiguousarray(array, np.float32) for name, array in tensors.items()})
    directory.mkdir(parents=True, exist_ok=True)
    with (
        open_atomic(directory / CONFIG_FILENAME) as config_file,
        open_atomic(directory / WEIGHTS_FILENAMES[format_name]) as weights_file,
    ):
        config_file.write(config_bytes)
        config_file.flush()
        weights_file.write(weights)


class ConfigFile:
    """A JSON object, with accessors whose errors name the file."""

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path, self.values = path, values

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is truncated or is not JSON: {error}.") from None
        if not isinstance(values, dict):
            raise ValueError(f"{path} does not contain a JSON object.")
        return cls(path, values)

    def get_section(self, name: str) -> "ConfigFile":
        """Return the nested object `name`, or an empty one if there is none."""
        section = self.values.get(name)
        return ConfigFile(self.path, section if isinstance(section, dict) else {})

    def get_choice(self, name: str, *supported: Any) -> Any:
        """Return the value of `name`, which must be in `supported`. The first of those is the default."""
        value = supported[0] if self.values.get(name) is None else self.values[name]
        if value not in supported:
            choices = " or ".join(map(repr, supported))
            raise ValueError(f"{self.path} has {name} = {value!r}, but deltaprop supports only {choices}.")
        return value

    def get_count(self, name: str) -> int:
        value = self.values.get(name)
        if not isinstance(value, int | float) or not 0 < value < np.inf:
            raise ValueError(f"{self.path} needs a positive number as {name}, but has {value!r}.")
        return max(1, round(value))  # SAELens allows a fractional k for BatchTopK.


class WeightsFile:
    """The tensors of a safetensors or .npz file. One that is never popped belongs to an unsupported feature."""

    def __init__(self, path: Path) -> None:
        self._path, self._tensors = path, _read_npz(path) if path.suffix == ".npz" else map_tensors(path)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def _get_tensor(self, name: str) -> NDArray[Any]:
        if name not in self._tensors:
            raise ValueError(f"{self._path} has no tensor {name!r}.")
        return self._tensors[name]

    def get_matrix_shape(self, name: str) -> tuple[int, ...]:
        if len(shape := self._get_tensor(name).shape) != 2:
            raise ValueError(f"{self._path} has {name!r} of shape {shape}, but deltaprop supports only a matrix.")
        return shape

    def pop_tensor(self, name: str, *shape: int) -> NDArray[np.float64]:
        tensor = np.array(upcast_bfloat16(self._get_tensor(name)), np.float64)
        del self._tensors[name]
        if tensor.shape != shape:
            raise ValueError(f"{self._path} has {name!r} of shape {tensor.shape}, but the model's sizes imply {shape}.")
        if not np.isfinite(tensor).all():
            raise ValueError(f"{self._path} has NaN or infinity in {name!r}.")
        return tensor

    def pop_unit_scaling_factors(self, latent_count: int) -> None:
        for name in "scaling_factor", "finetuning_scaling_factor":
            if name in self and not np.allclose(self.pop_tensor(name, latent_count), 1):
                raise ValueError(f"{self._path} has a {name} that is not 1, which deltaprop does not support.")

    def raise_if_tensors_remain(self) -> None:
        if self._tensors:
            raise ValueError(f"{self._path} has unsupported tensors: {', '.join(map(repr, self._tensors))}.")


def _read_npz(path: Path) -> dict[str, NDArray[Any]]:
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return {name: convert_to_array(name, archive[name]) for name in archive}
        except (ValueError, EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path} is truncated, corrupt or not an .npz file of numbers: {error}") from None


def get_exportable_sparsity(model: Any, format_name: str, *supported_types: type[SparseActivation]) -> SparseActivation:
    """Return the fitted sparsity of `model`, which must have one of `supported_types`."""
    from deltaprop.estimators.autoencoder import SparseDictionary  # Importing scikit-learn would slow down `load`.

    if not isinstance(model, SparseDictionary):
        raise ValueError(
            f"The {format_name} format stores a Transcoder or a SparseAutoencoder, not a {type(model).__name__}."
        )
    sparsity = model._net.sparsity
    if not isinstance(sparsity, SparseActivation) or type(sparsity) not in supported_types:
        names = ", ".join(cls.__name__ for cls in supported_types)
        raise ValueError(f"The {format_name} format cannot store {type(sparsity).__name__} sparsity, only {names}.")
    if isinstance(sparsity, TopK) and model.threshold_.any():
        raise ValueError(f"The {format_name} format cannot store a TopK that also has thresholds.")
    return sparsity
