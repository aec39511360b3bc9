"""Run a trained model on labelled rows. A file's columns are matched by name and parsed with the model's schema."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from deltaprop.estimators.tabular import TabularClassifier, TabularModel
from deltaprop.files.tables.cells import Array, Table
from deltaprop.files.tables.names import match_names
from deltaprop.files.tables.options import ReadOptions
from deltaprop.files.tables.parsing import parse_floats, record_conventions
from deltaprop.files.tables.reader import TableFile
from deltaprop.files.tables.schema import ColumnSchema, Schema
from deltaprop.workflows.tables.targets import describe_unlabelled_rows, find_labelled_rows, match_labels, read_weights


class LabelledPredictions(NamedTuple):
    """A model's outputs for the rows that have a target and a positive weight."""

    outputs: Array  # (rows, classes or targets)
    targets: Array  # (rows, targets), or class indices with -1 for an unknown class.
    weights: Array
    row_numbers: Array
    target_names: list[str]
    notes: Sequence[str] = ()
    unlabelled_count: int = 0
    network_outputs: Array | None = None  # Of a regressor, in the networks' units and with any quantiles.
    inputs: Table | None = None


class LabelledRows(NamedTuple):
    """The rows of a file that have a target and a positive weight."""

    table: Table
    y: Array
    weights: Array
    row_numbers: Array
    notes: Sequence[str]  # On the rows that were left out.
    unlabelled_count: int


def pair_predictions(
    model: TabularModel, outputs: Array, y: Array, weights: Array, row_numbers: Array, names: list[str]
) -> LabelledPredictions:
    """Encode the labels or numbers `y`, and note any class that the model does not know."""
    outputs, notes = outputs.reshape(len(y), -1), []
    if not isinstance(model, TabularClassifier):
        return LabelledPredictions(outputs, y.reshape(outputs.shape), weights, row_numbers, names)
    index_by_class = {label: index for index, label in enumerate(model.classes_.tolist())}
    class_indices = np.array([index_by_class.get(label, -1) for label in y.tolist()], np.intp)
    if len(unknown := np.flatnonzero(class_indices < 0)):
        example = f"{y.item(unknown[0])!r} in row {row_numbers[unknown[0]]}"
        if len(unknown) == len(y):
            raise ValueError(f"Column {names[0]!r} has none of the model's classes. It has {example}.")
        notes.append(
            f"Rows of a class that the model does not know, such as {example}: {len(unknown):,}. "
            "They count as errors in the accuracy, and are excluded from the other scores."
        )
    return LabelledPredictions(outputs, class_indices, weights, row_numbers, names, notes)


def predict_labelled_table(model: TabularModel, X: Any, y: Any) -> LabelledPredictions:
    """`X` and `y` are as `fit` takes them."""
    outputs, network_outputs = _predict_outputs(model, X)
    y, is_labelled = model._read_target(y, len(outputs))
    if (target_count := y[0].size if y.ndim > 1 else 1) != count_targets(model):
        raise ValueError(f"y has {target_count} targets for each row, but the model has {count_targets(model)}.")
    rows, names = np.flatnonzero(find_labelled_rows(~is_labelled, ["y"], "X")), get_target_names(model)
    data = pair_predictions(model, outputs[rows], y[rows], np.ones(len(rows)), rows, names)
    notes = [*describe_unlabelled_rows(is_labelled, np.arange(len(y))), *data.notes]
    inputs = Table({cells.name: cells.take_rows(rows) for cells in model._read_cells(X)}, model.schema_)
    return data._replace(
        inputs=inputs, notes=notes, network_outputs=None if network_outputs is None else network_outputs[rows]
    )


def _predict_outputs(model: TabularModel, X: Any) -> tuple[Array, Array | None]:
    """Return the probabilities or predictions, and a regressor's outputs in the networks' units."""
    if isinstance(model, TabularClassifier):
        return model.predict_proba(X), None
    outputs = model._predict_outputs(X)
    return model._task.unstandardize(model._task.select_points(outputs)), outputs


def limit_reader_threads(n_jobs: int | None) -> None:
    if n_jobs is not None:
        pa.set_cpu_count(n_jobs)


def open_model_input(model: TabularModel, path: Path, options: ReadOptions, targets: Sequence[str] = ()) -> TableFile:
    """A file with `targets` is read into memory, and any other is streamed."""
    limit_reader_threads(model.n_jobs)
    options = replace(options, missing=[*model.schema_.missing, *options.missing])
    return TableFile(path, options, [*list_used_columns(model), *targets], is_streaming=not targets)


def predict_labelled_file(
    model: TabularModel, path: Path, target: Sequence[str] = (), weight: str | None = None, **read_options: Any
) -> LabelledPredictions:
    """`target` overrides the target names of training."""
    if not (targets := target or model.schema_.targets):
        raise ValueError("The model was fitted in Python, and does not know its target's name. Pass --target COLUMN.")
    file = open_model_input(model, path, ReadOptions(**read_options), targets)
    targets, features = resolve_names(file, targets), list_used_columns(model)
    if len(targets) != count_targets(model):
        raise ValueError(f"--target names {len(targets)} columns, but the model has {count_targets(model)}.")
    if overlap := set(targets) & set(features):
        raise ValueError(f"Column {overlap.pop()!r} is one of the model's inputs, so it cannot be the --target.")
    has_text_labels = isinstance(model, TabularClassifier) and model.classes_.dtype.kind not in "iuf"
    default = ColumnSchema("text") if has_text_labels else ColumnSchema("number", unit="")
    trained = [model.schema_.columns[name] for name in model.schema_.targets] or [default] * len(targets)
    columns = {name: model.schema_.columns[name] for name in features} | dict(zip(targets, trained, strict=True))
    classes = model.classes_ if isinstance(model, TabularClassifier) else None
    rows = read_labelled_rows(file, path, replace(model.schema_, columns=columns), targets, classes, weight)
    outputs, network_outputs = _predict_outputs(model, rows.table)  # Parsing may add to the file's notes.
    data = pair_predictions(model, outputs, rows.y, rows.weights, rows.row_numbers, targets)
    notes = [*file.source.notes, *rows.notes, *data.notes]
    return data._replace(
        notes=notes, unlabelled_count=rows.unlabelled_count, network_outputs=network_outputs, inputs=rows.table
    )


def read_labelled_rows(
    file: TableFile, path: Path, schema: Schema, targets: Sequence[str], classes: Array | None, weight: str | None
) -> LabelledRows:
    """Read the columns of `schema`. `y` has labels that are matched to `classes`, or else is (rows, targets)."""
    columns, weight = dict(schema.columns), weight and file.find_column(weight)
    if weight and columns.setdefault(weight, ColumnSchema("number")).type != "number":
        raise ValueError(f"--weight needs numbers, but the model reads {weight!r} as {columns[weight]}.")
    schema = replace(schema, columns=columns)
    table = file.read_columns(list(columns), [name for name, column in columns.items() if column.type == "text"])
    record_conventions(table.columns.values(), schema)
    if classes is not None:
        y, is_missing = match_labels(table.columns[targets[0]], schema, classes)
    else:
        y = np.column_stack([parse_floats(table.columns[name], columns[name], schema) for name in targets])
        is_missing = np.isnan(y).any(axis=1)
    is_labelled = find_labelled_rows(is_missing, targets, path)
    weights = read_weights(table.columns[weight], schema, is_labelled) if weight else np.ones(len(table))
    if not len(rows := np.flatnonzero(is_labelled & (weights > 0))):
        raise ValueError(f"Column {weight!r} of {path} gives every row a --weight of 0.")
    row_numbers = np.asarray(table.columns[targets[0]].row_numbers)
    notes = describe_unlabelled_rows(is_labelled, row_numbers)
    if zero_weight_count := is_labelled.sum() - len(rows):
        notes.append(f"Rows of weight 0 left out: {zero_weight_count:,}.")
    kept_table = Table(table.take_rows(rows).columns, schema)
    return LabelledRows(kept_table, y[rows], weights[rows], row_numbers[rows], notes, int(is_missing.sum()))


def resolve_names(file: TableFile, values: Sequence[str]) -> list[str]:
    """Return the file's names for an option's values, each of which is a name or a comma-separated list of names."""
    names = (name for value in values for name in ([value] if match_names(value, file.names) else value.split(",")))
    return list(dict.fromkeys(map(file.find_column, names)))


def list_used_columns(model: TabularModel) -> list[str]:
    return [name for name, usage in model.columns_.items() if not usage.startswith("ignored")]


def get_target_names(model: TabularModel) -> list[str]:
    """A model that was fitted in Python gets "target", or "target_1" and so on."""
    count = count_targets(model)
    return list(model.schema_.targets) or (["target"] if count == 1 else [f"target_{i + 1}" for i in range(count)])


def count_targets(model: TabularModel) -> int:
    return 1 if model.oof_targets_.ndim == 1 else int(model.oof_targets_.shape[1])
