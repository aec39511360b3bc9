"""The sections that explain a tabular model: the effects of its top columns, and contributions to single rows."""

import re
import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from deltaprop import plots
from deltaprop.backends.ops import Array
from deltaprop.display import DisplayTable
from deltaprop.estimators.tabular import TableWarning, TabularClassifier, TabularModel
from deltaprop.estimators.tabular.background import get_background_values
from deltaprop.estimators.tabular.columns import SECONDS_PER_DAY, Category, Date, Number
from deltaprop.estimators.tabular.sparse import SparseCells
from deltaprop.estimators.tabular.tasks import RegressionTask
from deltaprop.files.tables import cells
from deltaprop.plots.axes import format_number, set_fitted_title
from deltaprop.plots.explanations import draw_effect
from deltaprop.reports.blocks import Block, Plot
from deltaprop.workflows.tables.inputs import LabelledPredictions, get_target_names
from deltaprop.workflows.tables.prediction import get_positive_index, select_contributions

_MAX_EFFECTS, _MAX_CATEGORIES, _MAX_CURVES = 6, 10, 5
_MAX_WATERFALLS, _MAX_LISTED_CONTRIBUTIONS, _MAX_VALUE_LENGTH = 4, 3, 80
_MAX_EXPLAINED_OUTPUTS = 200  # The time is quadratic in the number of classes.
_MIN_KNOTS_TO_TRIM = 25
_LONG_DECIMAL = re.compile(r"-?\d+\.\d{7,}(e[+-]?\d+)?")


def describe_effects(model: TabularModel) -> Iterator[Block]:
    """Plot the partial dependence on each of the most important columns that has values to vary."""
    used = model._get_ensemble().encoding.used
    indices = {column.name: index for index, column in enumerate(used)}
    grids = {name: grid for name in model.importances_ if len(grid := _select_grid(used[indices[name]])) > 1}
    if not grids:
        yield "No column has an effect to plot."
        return
    if isinstance(model, TabularClassifier):
        names, is_binary = [*map(str, model.classes_.tolist())], len(model.classes_) == 2
        frequent = np.argsort(-model.oof_predictions_.mean(axis=0), kind="stable")[:_MAX_CURVES].tolist()
        outputs = [get_positive_index(model)] if is_binary else frequent
        quantity = f"probability of {names[outputs[0]] if is_binary else 'the most frequent classes'}"
    else:
        names, outputs = get_target_names(model), [0]
        quantity = f"prediction of {names[0]}"
    yield (
        f"Partial dependence: the mean {quantity} when one column is set to each value in the model's background rows. "
        "Points are at quantiles of the training values, or at the most frequent categories. A date is averaged over "
        "its week."
    )
    for name, grid in list(grids.items())[:_MAX_EFFECTS]:
        column, curves = used[indices[name]], _compute_partial_dependence(model, indices[name], grid)
        points = grid.astype(np.int64).astype("M8[s]") if isinstance(column, Date) else grid
        if isinstance(column, Category):
            points = np.array([key or "(missing)" for key in column.keys[: len(grid)]], object)
        draw = partial(draw_effect, name, points, curves[:, outputs], [names[index] for index in outputs])
        yield Plot(f"The effect of {name}", draw, (4.8, 3.2 if len(outputs) == 1 else 3.8))


def _select_grid(column: object) -> Array:
    if isinstance(column, Category):
        return np.arange(min(len(column.keys), _MAX_CATEGORIES))
    if not isinstance(column, Number) or not (scale := column.scales[0]):
        return np.empty(0)
    # The first and last knots are the extremes, and one outlier would compress the axis.
    return scale.knots[1:-1] if len(scale.knots) >= _MIN_KNOTS_TO_TRIM else scale.knots


def _compute_partial_dependence(model: TabularModel, column_index: int, grid: Array) -> Array:
    """Return (grid points, classes or targets)."""
    ensemble = model._get_ensemble()
    background, row_count = get_background_values(ensemble)
    points = grid
    if isinstance(ensemble.encoding.used[column_index], Date):  # Otherwise weekdays and hours would look like noise.
        days = (grid // SECONDS_PER_DAY)[:, None] + np.arange(-3, 4)
        points = days.ravel() * SECONDS_PER_DAY
        times_of_day = np.tile(background[column_index] % SECONDS_PER_DAY, len(points))
        column_values = points.repeat(row_count) + np.where(np.isnan(times_of_day), 0, times_of_day)
    else:
        column_values = points.repeat(row_count)
    values = [column[np.tile(np.arange(row_count), len(points))] for column in background]
    values[column_index] = column_values
    outputs = ensemble.predict(values, len(column_values), model.device, model.n_jobs)
    if isinstance(ensemble.task, RegressionTask):
        outputs = ensemble.task.unstandardize(ensemble.task.select_points(outputs))
    return np.asarray(outputs.reshape(len(grid), len(outputs) // len(grid), -1).mean(axis=1))


def explain_rows(model: TabularModel, data: LabelledPredictions, rows: Array, table: DisplayTable) -> Iterator[Block]:
    """Yield `table`, which lists `rows` of `data`, with their largest contributions, and waterfalls of the first."""
    if data.inputs is None or data.outputs.shape[1] > _MAX_EXPLAINED_OUTPUTS or not data.inputs.columns:
        yield table
        yield from ["Pass data to see these rows' values and contributions."] * (data.inputs is None)
        return
    columns = {name: column.take_rows(rows) for name, column in data.inputs.columns.items()}
    x = cells.Table(columns, data.inputs.schema)
    # The whole of the data has had its warnings. The worst rows alone have more missing and unseen values.
    with warnings.catch_warnings(action="ignore", category=TableWarning):
        contributions, quantity = _compute_contributions(model, x, data, rows)
    texts = {name: _format_cells(column, model.columns_.get(name) == "number") for name, column in columns.items()}
    names, lines, waterfalls = list(model.columns_), [], []
    for index, terms in enumerate(contributions):
        values = [texts[name][index] if name in texts else "" for name in names]
        largest = np.argsort(-np.abs(terms[:-1]), kind="stable")[:_MAX_LISTED_CONTRIBUTIONS]
        listed = [f"{names[i]} = {values[i]} ({format_number(terms[i], '+')})" if terms[i] else "" for i in largest]
        lines.append((*table.rows[index], *listed))
        title = f"Row {data.row_numbers[rows[index]]}"
        draw = partial(_draw_waterfall, title, terms, names, values)
        waterfalls.append(Plot(f"{title}: contributions", draw, (4.9, 4)))
    yield f"Each column's value is followed by its contribution to {quantity}."
    header = "largest contribution", "second", "third"
    yield table._replace(header=(*table.header, *header[: len(names)]), rows=lines)
    yield from waterfalls[:_MAX_WATERFALLS]


def _compute_contributions(
    model: TabularModel, x: cells.Table, data: LabelledPredictions, rows: Array
) -> tuple[Array, str]:
    """Return (rows, columns + 1) for `x`, which has `rows` of `data`, and the name of their sum."""
    if not isinstance(model, TabularClassifier):
        contributions = model.predict_contributions(x).reshape(len(rows), len(data.target_names), -1)
        return contributions[:, 0], f"the prediction of {data.target_names[0]}"
    quantity = "the true class's log-probability"
    if len(model.classes_) == 2:
        quantity = f"the log-odds of {model.classes_.tolist()[get_positive_index(model)]}"
    return select_contributions(model, x, data.targets[rows]), quantity


def _draw_waterfall(title: str, terms: Array, names: list[str], values: list[str], *, ax: Axes) -> Axes:
    set_fitted_title(ax, title)
    return plots.waterfall(terms, names, values, ax=ax)


def _format_cells(column: cells.Cells, is_number: bool) -> list[str]:
    """Free text is shortened, and so are the digits of a number that a text file has in full precision."""
    if isinstance(column, SparseCells):
        return [f"{count:,} nonzeros" for count in np.diff(column.values.indptr)]
    if column.dtype_kind == "f":
        return ["(missing)" if np.isnan(value) else f"{value:.7g}" for value in column.values]
    texts = (text.removesuffix(" 00:00:00") or "(missing)" for text in column.text.to_pylist())
    if is_number:
        return [f"{float(text):.7g}" if _LONG_DECIMAL.fullmatch(text) else text for text in texts]
    return [text[:_MAX_VALUE_LENGTH] + "…" * (len(text) > _MAX_VALUE_LENGTH) for text in texts]
