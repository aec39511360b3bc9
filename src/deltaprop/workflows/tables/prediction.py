"""Predict with a tabular model on a table file, one block of rows at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray

from deltaprop.estimators.tabular import TabularClassifier, TabularModel, TabularRegressor
from deltaprop.estimators.tabular.tasks import ClassificationTask
from deltaprop.files.tables.cells import Table
from deltaprop.files.tables.reader import TableFile
from deltaprop.workflows.options import UsageError
from deltaprop.workflows.tables.inputs import get_target_names, list_used_columns, resolve_names


class PredictOptions(NamedTuple):
    """The options of `deltaprop predict` that select the output columns."""

    keep: Sequence[str] = ()
    probabilities: bool = False
    interval: float | None = None
    threshold: float | None = None
    explain: bool = False


def predict_blocks(model: TabularModel, file: TableFile, options: PredictOptions) -> Iterator[pl.DataFrame]:
    """Yield the `keep` columns and the predictions. `file` is from `open_model_input`."""
    keep, probabilities, interval, threshold, explain = options
    if threshold is not None and len(getattr(model, "classes_", ())) != 2:
        raise UsageError("--threshold is for a classifier with two classes.")
    if threshold is not None and not 0 <= threshold <= 1:
        raise UsageError(f"--threshold must be a probability from 0 to 1, not {threshold:g}.")
    if probabilities and not isinstance(model, TabularClassifier):
        raise UsageError("--probabilities is for a classifier, but the model is a regressor. Try --interval 0.9.")
    if interval is not None and not isinstance(model, TabularRegressor):
        raise UsageError("--interval is for a regressor, but the model is a classifier. Try --probabilities.")
    if interval is not None and not 0 < interval < 1:
        raise UsageError(f"--interval must be a fraction between 0 and 1, such as 0.9, not {interval:g}.")
    copied_names, targets = resolve_names(file, keep), get_target_names(model)
    # A model that uses no column still needs the row count.
    for block in file.read_blocks(list(dict.fromkeys([*list_used_columns(model), *copied_names])) or file.names[:1]):
        x = Table(block.columns, model.schema_)
        if isinstance(model, TabularClassifier):
            predictions = _predict_classes(model, x, targets[0], options)
        else:
            predictions = _predict_numbers(model, x, targets, interval)
            predictions |= _name_contributions(model, model.predict_contributions(x), targets) if explain else {}
        if conflicts := set(copied_names) & set(predictions):
            raise ValueError(f"--keep {conflicts.pop()!r} has the name of a column of predictions. Rename it.")
        copies = {name: pl.Series(block.columns[name].text).replace("", None) for name in copied_names}
        yield pl.DataFrame(copies | predictions)


def _predict_classes(model: TabularClassifier, x: Table, target: str, options: PredictOptions) -> dict[str, Any]:
    probabilities, labels = model.predict_proba(x), pl.Series(model.classes_.tolist())
    class_indices = probabilities.argmax(axis=1)
    if options.threshold is not None:
        positive = get_positive_index(model)
        class_indices = np.where(probabilities[:, positive] >= options.threshold, positive, 1 - positive)
    columns: dict[str, Any] = {f"predicted_{target}": labels.gather(class_indices)}
    if options.probabilities:
        names = labels.cast(pl.String)  # In the format of the predicted labels.
        columns |= {f"probability_{name}": column for name, column in zip(names, probabilities.T, strict=True)}
    if options.explain:
        columns |= _name_contributions(model, select_contributions(model, x, class_indices), [target])
    return columns


def get_positive_index(model: TabularClassifier) -> int:
    """Return the index of the positive one of two classes: the second, unless the first is rare."""
    return cast(ClassificationTask, model._get_ensemble().task).positive_index


def select_contributions(model: TabularClassifier, x: Table, class_indices: NDArray[Any]) -> NDArray[Any]:
    """Return (rows, columns + 1): those to the positive one of two classes, or else to each row's `class_indices`."""
    contributions = model.predict_contributions(x)
    if contributions.ndim == 3:
        return np.asarray(contributions[np.arange(len(x)), class_indices])
    return contributions if get_positive_index(model) else 0 - contributions


def _name_contributions(model: TabularModel, contributions: NDArray[Any], targets: Sequence[str]) -> dict[str, Any]:
    """With several targets, each name starts with its target's."""
    names = [*(f"contribution_{name}" for name in model.columns_), "baseline"]
    prefixes = [f"{target}_" for target in targets] if len(targets) > 1 else [""]
    columns = contributions.reshape(len(contributions), -1).T
    return dict(zip((prefix + name for prefix in prefixes for name in names), columns, strict=True))


def _predict_numbers(
    model: TabularRegressor, x: Table, targets: Sequence[str], coverage: float | None
) -> dict[str, Any]:
    outputs: dict[str, NDArray[Any]] = {"predicted": model.predict(x)}
    if coverage is not None:
        outputs["low"], outputs["high"] = model.predict_interval(x, coverage)
    if model.quantiles_:
        outputs |= dict(zip((f"quantile_{q}" for q in model.quantiles_), model.predict_quantiles(x).T, strict=True))
    return {
        f"{prefix}_{target}": values.reshape(len(x), -1)[:, index]
        for index, target in enumerate(targets)
        for prefix, values in outputs.items()
    }
