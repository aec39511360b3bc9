"""Write a model in another library's format."""

import os
from importlib import import_module
from pathlib import Path
from typing import Any

# Each format is a module of this package with `write(model, path)`, imported only on demand.
FORMATS = ("onnx", "saelens", "sparsify")


def export(model: Any, path: str | os.PathLike[str], format: str) -> None:  # noqa: A002
    """Write `model` so that another library gives its results on raw inputs.

    `"onnx"` takes a `Network` or any of the estimators, and writes one file. `"saelens"` and `"sparsify"` take
    a `SparseAutoencoder` or a `Transcoder`, and write a directory that `load` also opens. A model that the format
    cannot store raises a `ValueError` that names it, and nothing is written.
    """
    if format not in FORMATS:
        raise ValueError(f"There is no format {format!r}. Choose from {', '.join(FORMATS)}.")
    import_module(f"deltaprop.exchange.{format}").write(model, Path(path))
