"""Parse the target and weight columns of a table file."""

from collections.abc import Sequence

import numpy as np

from deltaprop.estimators.tabular.categories import UNSEEN, CategoryIndex, find_spelling_variants
from deltaprop.estimators.tabular.columns import count_texts
from deltaprop.estimators.task_inference import TaskName, are_integers, check_class_labels, infer_column_task
from deltaprop.files.tables.cells import NA_TOKENS, Array, Cells
from deltaprop.files.tables.parsing import parse_categories, parse_floats
from deltaprop.files.tables.schema import Schema


def parse_column(cells: Cells, schema: Schema) -> tuple[Array, Array]:
    """Return each row's text or float, and the mask of missing values."""
    if (column := schema.columns[cells.name]).type != "text":
        return (values := parse_floats(cells, column, schema)), np.isnan(values)
    texts, codes = parse_categories(cells, column)
    return np.array(texts, object)[codes], np.array([not text for text in texts])[codes]


def find_labelled_rows(is_missing: Array, targets: Sequence[str], source: object) -> Array:
    if is_missing.all():
        raise ValueError(f"No row of {source} has a value for {' and '.join(map(repr, targets))}.")
    return ~is_missing


def describe_unlabelled_rows(is_labelled: Array, row_numbers: Array) -> list[str]:
    numbers = row_numbers[~is_labelled]
    prefix = f"Left out {len(numbers):,} of {len(row_numbers):,} rows for having no target."
    return [f"{prefix} The first is row {number}." for number in numbers[:1]]


def read_training_targets(
    columns: Sequence[Cells], schema: Schema, task: TaskName | None, categorical: Sequence[str]
) -> tuple[TaskName, Array]:
    """Return the task and y, which is a matrix for several targets. `columns` have no missing values."""
    values = [parse_column(cells, schema)[0] for cells in columns]
    first, name = schema.columns[columns[0].name], columns[0].name
    if task is None and (len(columns) > 1 or first.unit or first.type == "duration"):
        task = "regression"
    task = task or (infer_column_task(values[0]) if first.type == "number" else "classification")
    for cells, column_values in zip(columns, values, strict=True):
        if (column_type := schema.columns[cells.name].type) == "date":
            raise ValueError(
                f"The target {cells.name!r} contains dates, but only classes and numbers can be predicted."
            )
        if (column_values == column_values[0]).all():
            raise ValueError(
                f"The target {cells.name!r} is '{cells.text[0]}' in every row, so there is nothing to learn."
            )
        if task == "regression" and column_type == "text":
            is_word = np.isnan(cells.numbers.point)
            cells.raise_if_any(
                is_word | ~is_word.any(), f"but regression needs numbers. Pass --numeric {cells.name!r}."
            )
    if task == "regression":
        return task, values[0] if len(values) == 1 else np.column_stack(values)
    if len(columns) > 1:
        raise ValueError(f"Classification takes one --target, not {len(columns)}.")
    labels = values[0]
    if first.type == "text":
        texts, codes = parse_categories(columns[0], first)
        variants = {} if name in categorical else find_spelling_variants(name, count_texts(texts, codes))
        labels = np.array([variants.get(text, text) for text in texts])[codes]
    check_class_labels(labels, f"The target {name!r}")
    if first.type == "text":
        return task, labels
    return task, labels.astype(bool if first.type == "boolean" else np.int64 if are_integers(labels) else str)


def match_labels(cells: Cells, schema: Schema, classes: Array) -> tuple[Array, Array]:
    """Return each row's class, or its text if it matches none, and the mask of missing values."""
    if (column := schema.columns[cells.name]).type == "text":
        texts, codes = parse_categories(cells, column)
    else:
        texts, codes = Cells(cells.name, parse_floats(cells, column, schema), cells.source).dictionary
    known, index = classes.tolist(), CategoryIndex(list(map(str, classes.tolist())))
    indices = list(map(index.find_index, texts))
    labels = [text if match == UNSEEN else known[match] for text, match in zip(texts, indices, strict=True)]
    is_missing = np.array([text in NA_TOKENS for text in texts]) & np.equal(indices, UNSEEN)
    return np.array(labels, object)[codes], is_missing[codes]


def read_weights(cells: Cells, schema: Schema, is_required: Array) -> Array:
    weights, is_missing = parse_column(cells, schema)
    cells.raise_if_any(weights < 0, "but a --weight cannot be negative.")
    cells.raise_if_any(is_required & is_missing, "but every row needs a --weight.")
    return weights
