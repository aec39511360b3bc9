"""Select a model's sections. Each family is imported on demand, because estimators import scikit-learn."""

import os
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from deltaprop import __version__
from deltaprop.files.atomic import validate_replaceable
from deltaprop.reports.blocks import Section
from deltaprop.reports.dataset import prepare_dataset
from deltaprop.reports.network import create_network_sections
from deltaprop.reports.page import write_page
from deltaprop.workflows.arrays.inputs import read_inputs
from deltaprop.workflows.arrays.targets import read_targets
from deltaprop.workflows.models import get_model_family

_DEFAULT_MAX_TOKENS = 1 << 16


def write_report(
    model: Any, path: str | os.PathLike[str], X: Any = None, y: Any = None, *, latents: ArrayLike | None = None
) -> None:
    """Write a self-contained HTML report on a model, as `deltaprop inspect` does. It embeds some rows of `X`.

    Args:
        model: A `Network`, or a fitted MLP, tabular estimator, `SparseAutoencoder` or `Transcoder`.
        path: The output file, which is replaced atomically.
        X: Inputs as the model's `fit` takes them, but not an iterator of batches. They add predictions or
            reconstruction errors. A `Network` also takes images, (rows, height, width) or (rows, height, width, 3).
            `ModelActivations` add a feature browser.
        y: Targets as `fit` takes them. They add scores and the largest errors. A tabular model needs them with `X`,
            and an autoencoder takes none.
        latents: The indices of the latents whose top activations on `X` are shown. By default, a selection.

    Raises:
        ValueError: If `model` is not fitted, or `X` and `y` do not match it.
        OSError: If `path` cannot be written.
    """
    validate_replaceable(path)
    family = get_model_family(model)
    if y is not None and (X is None or (family == "autoencoder" and not model._has_targets)):
        raise ValueError("y needs X." if X is None else "y must be None: an autoencoder is evaluated on X alone.")
    if latents is not None and (X is None or family != "autoencoder"):
        raise ValueError("latents needs X, and an autoencoder or a transcoder.")
    if family == "network":
        sections = create_network_sections(getattr(model, "network_", model), prepare_dataset(model, X, y))
    elif family == "tabular":
        from deltaprop.reports.tabular import create_tabular_sections
        from deltaprop.workflows.tables.inputs import predict_labelled_table

        if X is not None and y is None:
            raise ValueError("X needs y: a tabular model's report compares its predictions with the targets.")
        data = None if X is None else predict_labelled_table(model, X, y)
        sections = create_tabular_sections(model, data, "by 0-based row index")
    else:
        from deltaprop.estimators.autoencoder.validation import open_activations
        from deltaprop.reports.autoencoder import create_autoencoder_sections

        sections = create_autoencoder_sections(model, X if y is None else open_activations(X, y), latents)
    write_page(path, type(model).__name__, f"Written by deltaprop {__version__}.", sections)


def create_file_sections(model: Any, paths: list[Path], labels: Path | None = None, **options: Any) -> list[Section]:
    """Return the sections for a model from `load_model` and its data files, if any. `options` are for their reader."""
    family = get_model_family(model)
    if family == "network":
        x = read_inputs(paths[0], model.sizes[0], flatten=False) if paths else None
        y = None if x is None or labels is None else read_targets(model, labels, len(x))
        return create_network_sections(model, prepare_dataset(model, x, y))
    if family == "tabular":
        from deltaprop.reports.tabular import create_tabular_sections
        from deltaprop.workflows.tables.inputs import predict_labelled_file

        data = predict_labelled_file(model, paths[0], **options) if paths else None
        return create_tabular_sections(model, data, "by row number in the file")
    from deltaprop.reports.autoencoder import create_autoencoder_sections
    from deltaprop.workflows.activations import open_evaluation_data

    latents = options.pop("latent", None)
    rows = open_evaluation_data(model, paths, options, _DEFAULT_MAX_TOKENS) if paths else None
    return create_autoencoder_sections(model, rows, latents)
