"""Open a saved model of any type."""

import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from deltaprop.exchange.directories import CONFIG_FILENAME, WEIGHTS_FILENAMES, detect_formats
from deltaprop.exchange.hub import resolve_model_path
from deltaprop.files.tensors import map_tensors
from deltaprop.formulas.activations import Activation
from deltaprop.formulas.costs import Cost
from deltaprop.formulas.naming import get_formula_name
from deltaprop.layers import Layer
from deltaprop.serialization.archive import Archive, read_archive
from deltaprop.serialization.values import decode_value
from deltaprop.training.network import Network

_NETWORK_TYPES = ("network", "mlp_classifier", "mlp_regressor")
# Estimators that are more than one network, by module and class. They import scikit-learn, which is slow.
_ESTIMATOR_CLASSES = {
    "sparse_autoencoder": ("autoencoder", "SparseAutoencoder"),
    "transcoder": ("autoencoder", "Transcoder"),
    "tabular_classifier": ("tabular", "TabularClassifier"),
    "tabular_regressor": ("tabular", "TabularRegressor"),
}


def load(
    path: str | os.PathLike[str],
    *,
    formulas: Iterable[Activation | Cost | Layer] = (),
    device: str = "cpu",
    n_jobs: int | None = None,
) -> Any:
    """Load a saved model. No code from the file is run.

    Args:
        path: A file that `save` wrote, or a directory in the format of SAELens, sparsify or Gemma Scope. Only a string
            of the form `"hf://OWNER/NAME[@REVISION][/PATH]"` is downloaded, from the Hugging Face Hub.
        formulas: The model's custom activations, costs and layers.
        device: "cpu", "cuda" or "numpy".
        n_jobs: The maximum number of threads.

    Returns:
        The `Network` or estimator. A directory gives a `SparseAutoencoder` or a `Transcoder`.

    Raises:
        ValueError: If the file is truncated, modified, of a newer format or not a model, or `formulas` is incomplete.
    """
    path = resolve_model_path(path)
    if path.is_dir():
        return _read_directory(path, _detect_format(path), device=device, n_jobs=n_jobs)
    if format_name := _detect_gemma_scope_file(path):
        return _read_directory(path.parent, format_name, device=device, n_jobs=n_jobs)
    archive, formulas = read_archive(path), list(formulas)
    if archive.model_type not in (*_NETWORK_TYPES, *_ESTIMATOR_CLASSES):
        raise ValueError(f"{os.fspath(path)} has the unknown model type {archive.model_type!r}. Upgrade deltaprop.")
    for formula in formulas:
        if isinstance(formula, Activation | Cost):
            get_formula_name(formula)  # An error in the caller's own code must not be reported as a corrupt file.
    with _translate_load_errors(path):
        return _deserialize_model(archive, formulas, device, n_jobs)


def _read_directory(directory: Path, format_name: str, **device_options: Any) -> Any:
    if format_name.startswith("gemma_scope"):
        from deltaprop.exchange import gemma_scope

        return gemma_scope.read_model(directory / WEIGHTS_FILENAMES[format_name], **device_options)
    return import_module(f"deltaprop.exchange.{format_name}").read_model(directory, **device_options)


def _deserialize_model(archive: Archive, formulas: list[Any], device: str, n_jobs: int | None) -> Any:
    model_type, config, arrays = archive
    if model_type in _ESTIMATOR_CLASSES:
        module, name = _ESTIMATOR_CLASSES[model_type]
        estimator = getattr(import_module(f"deltaprop.estimators.{module}"), name)
        return estimator.from_state(config, arrays, device=device, n_jobs=n_jobs)
    if model_type == "network":
        return Network.from_state(config, arrays, formulas=formulas, device=device, n_jobs=n_jobs)
    from deltaprop.estimators import classifier, regressor

    sections = config["estimator"]
    config["estimator"] = {key: {n: decode_value(v, formulas) for n, v in sections[key].items()} for key in sections}
    mlp = classifier.MLPClassifier if model_type == "mlp_classifier" else regressor.MLPRegressor
    return mlp.from_state(config, arrays, formulas=formulas, device=device, n_jobs=n_jobs)


@contextmanager
def _translate_load_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """A valid checksum does not imply a valid config."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise ValueError(f"{os.fspath(path)} is corrupt: an entry of its config is missing or invalid.") from error


def _detect_gemma_scope_file(path: Path) -> str | None:
    """A file that `save` wrote may have any name, so the content must match too."""
    if path.name == WEIGHTS_FILENAMES["gemma_scope"] and zipfile.is_zipfile(path):
        return "gemma_scope"
    if path.name == WEIGHTS_FILENAMES["gemma_scope_2"] and "w_enc" in map_tensors(path):
        return "gemma_scope_2"
    return None


def _detect_format(directory: Path) -> str:
    formats = detect_formats(directory)
    if len(formats) == 1:
        return formats[0]
    subdirectories = sorted(path.parent.name for path in directory.glob(f"*/{CONFIG_FILENAME}"))
    hint = f" Name one of the directories in it, such as {subdirectories[0]}." if subdirectories else ""
    raise ValueError(
        f"{directory} is a directory, so it must hold either {' or '.join(WEIGHTS_FILENAMES.values())}.{hint}"
    )
