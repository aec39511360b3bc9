"""Predict with a network, and score its predictions."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.files.atomic import open_atomic
from deltaprop.metrics import compute_r2, compute_rmse
from deltaprop.training.network import Network
from deltaprop.training.outputs import get_classes, is_regression, to_class_scores
from deltaprop.workflows.arrays.inputs import iter_blocks

_SCORE_FORMATS = {"accuracy": ".2%", "R2": ".4f"}


def score_network(net: Network, x: Array, y: Array) -> dict[str, Array]:
    """Return accuracy and cost for classification, or each output's RMSE and R². `y` is from `encode_labels`."""
    if is_regression(net):
        predictions = net.predict(x)[:, : net.architecture.loss.target_size]  # Without GaussianNLL's log-variances.
        y = y.reshape(len(y), -1)
        return {
            "RMSE": _score_observed(compute_rmse, predictions, y),
            "R2": _score_observed(compute_r2, predictions, y),
        }
    cost, accuracy = net.evaluate(x, y)
    return ({} if accuracy is None else {"accuracy": np.array([accuracy])}) | {"cost": np.array([cost])}


def _score_observed(metric: Callable[[Array, Array], Array], predictions: Array, y: Array) -> Array:
    """Return each column's score on the rows where its target is not NaN. It is NaN if there are none."""
    if (is_observed := ~np.isnan(y)).all():
        return metric(predictions, y)
    return np.array(
        [
            metric(predictions[rows, column, None], y[rows, column, None])[0] if rows.any() else np.nan
            for column, rows in enumerate(is_observed.T)
        ]
    )


def format_scores(scores: dict[str, Array]) -> dict[str, str]:
    return {name: " ".join(format(v, _SCORE_FORMATS.get(name, ".4g")) for v in scores[name]) for name in scores}


def predict_rows(net: Network, x: Array, probabilities: bool) -> Array:
    """Return a column of classes, or the outputs if `probabilities` is set or the network has no classes."""
    outputs = to_class_scores(net.predict(x)) if net.classes else net.predict(x)
    if probabilities or (classes := get_classes(net)) is None:
        return outputs
    return np.asarray(np.array(classes)[outputs.argmax(axis=1, keepdims=True)])


def write_predictions(path: Path, predictions: Array, header: Sequence[object] | None) -> None:
    """Write CSV unless the suffix is .npy, which stores a single column as a vector."""
    with open_atomic(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, predictions[:, 0] if predictions.shape[1] == 1 else predictions)
        else:
            file.writelines(text.encode() for text in format_predictions(predictions, header))


def format_predictions(predictions: Array, header: Sequence[object] | None) -> Iterator[str]:
    import polars as pl  # Slow to import, and no other array workflow needs it.

    from deltaprop.files.tables.writing import format_csv

    if predictions.dtype.kind in "bO":  # Booleans and huge integers are formatted as in the header.
        predictions = predictions.astype(str)
    if header is not None:
        yield from format_csv([pl.DataFrame([list(map(str, header))], orient="row")], header=False)
    yield from format_csv((pl.from_numpy(block, orient="row") for block in iter_blocks(predictions)), header=False)
