"""The out-of-fold predictions of a tabular model, as a table."""

from typing import Any

import polars as pl

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular import TabularClassifier, TabularModel
from deltaprop.workflows.tables.inputs import get_target_names


def tabulate_out_of_fold(model: TabularModel, row_numbers: Array, y: Array) -> pl.DataFrame:
    """Return each scored row's number, target and predictions. `model.oof_rows_` indexes `row_numbers` and `y`."""
    names, row_count = get_target_names(model), len(model.oof_rows_)
    columns: dict[str, Any] = {"row": row_numbers[model.oof_rows_]}
    if isinstance(model, TabularClassifier):
        labels, probabilities = pl.Series(model.classes_.tolist()), model.oof_predictions_
        columns[f"true_{names[0]}"] = model.oof_targets_.tolist()
        columns[f"predicted_{names[0]}"] = labels.gather(probabilities.argmax(axis=1))
        columns |= {f"probability_{label}": probabilities[:, i] for i, label in enumerate(labels.cast(pl.String))}
        return pl.DataFrame(columns)
    for index, name in enumerate(names):
        # A regressor's `oof_targets_` have the rounding errors of float32.
        for prefix, values in ("true", y[model.oof_rows_]), ("predicted", model.oof_predictions_):
            columns[f"{prefix}_{name}"] = values.reshape(row_count, -1)[:, index]
    columns |= {f"quantile_{q}_{names[0]}": model.oof_quantiles_[:, i] for i, q in enumerate(model.quantiles_)}
    return pl.DataFrame(columns)
