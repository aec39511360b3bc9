"""Train a tabular model on a table file."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from deltaprop.estimators.tabular import TableWarning, TabularClassifier, TabularModel, TabularRegressor
from deltaprop.estimators.tabular.loss_tasks import find_invalid_targets, validate_quantiles
from deltaprop.estimators.tabular.tasks import CLASSIFICATION_METRICS, REGRESSION_METRICS
from deltaprop.files.tables.cells import Array, Cells, Table
from deltaprop.files.tables.options import ReadOptions
from deltaprop.files.tables.reader import TableFile
from deltaprop.files.tables.schema import Schema
from deltaprop.workflows.options import TaskOption, UsageError, draw_seed, drop_unset, format_option, get_choice
from deltaprop.workflows.tables.inputs import limit_reader_threads, read_labelled_rows, resolve_names
from deltaprop.workflows.tables.out_of_fold import tabulate_out_of_fold
from deltaprop.workflows.tables.targets import (
    describe_unlabelled_rows,
    find_labelled_rows,
    parse_column,
    read_training_targets,
    read_weights,
)


@dataclass(frozen=True)
class TableTrainOptions:
    """One field for each option. `None` selects the inferred value or the library's default."""

    target: Sequence[str]
    task: TaskOption | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    text: Sequence[str] = ()
    numeric: Sequence[str] = ()
    date: Sequence[str] = ()
    group: str | None = None
    time: str | None = None
    weight: str | None = None
    class_weight: str | None = None
    preset: str | None = None
    time_limit: float | None = None
    folds: int | None = None
    validation_data: Path | None = None
    loss: str | None = None
    quantiles: Sequence[float] | None = None
    tweedie_power: float | None = None
    eval_metric: str | None = None
    seed: int = field(default_factory=draw_seed)

    def __post_init__(self) -> None:
        if self.validation_data and (conflicts := drop_unset(group=self.group, time=self.time, folds=self.folds)):
            raise UsageError(f"--validation-data replaces the folds, so --{next(iter(conflicts))} does not apply.")
        for option, loss in ("quantiles", "quantile"), ("tweedie_power", "tweedie"):
            if getattr(self, option) is not None and self.loss != loss:
                raise UsageError(f"{format_option(option)} needs --loss {loss}.")
        if self.tweedie_power is not None and not 1 < self.tweedie_power < 2:
            raise UsageError(f"--tweedie-power must be above 1 and below 2, not {self.tweedie_power:g}.")
        validate_quantiles("--quantiles", self.quantiles)
        if self.loss and self.task == "classification":
            raise UsageError("--loss is for regression, but --task is classification.")
        if self.loss == "quantile" and len(self.target) > 1:
            raise UsageError(f"--loss quantile takes one --target, not {len(self.target)}.")
        if self.time_limit is not None and not self.time_limit > 0:
            raise UsageError(f"--time-limit must be above 0, not {self.time_limit:g}.")


class TableRun:
    """The constructor reads and validates the file, and `fit_model` fits `model`."""

    def __init__(
        self, path: Path, read_options: ReadOptions, options: TableTrainOptions, device_options: dict[str, Any]
    ) -> None:
        limit_reader_threads(device_options.get("n_jobs"))
        expected_names = [*options.target, *",".join(options.target).split(",")]
        self._file = file = TableFile(path, read_options, expected_names, is_streaming=False)
        self._options = options = _resolve_option_names(file, options)
        self._roles = _assign_roles(options)
        group, weight = ([] if name is None else [name] for name in (options.group, options.weight))
        table, schema = file.read_all(
            {
                "text": [*options.categorical, *options.text, *group],
                "number": [*options.numeric, *weight],
                "date": options.date,
            },
            options.ignore,
        )
        self._table, self._schema = table, schema
        self._parsed = {name: parse_column(cells, schema) for name, cells in table.columns.items()}
        for name in file.unnamed.intersection(table.columns) - {options.time}:
            if schema.columns[name].type != "date" and _is_row_index(self._parsed[name][0]):
                self._roles.setdefault(name, "row names, left out")
        if not (features := [name for name in table.columns if name not in self._roles]):
            raise ValueError(f"{path} has no column to predict {options.target[0]!r} from.")
        is_missing = np.any([self._parsed[name][1] for name in options.target], axis=0)
        self._is_labelled = find_labelled_rows(is_missing, options.target, path)
        self._notes = list(file.source.notes)

        labelled = table.take_rows(np.flatnonzero(self._is_labelled)).columns
        targets = [labelled[name] for name in options.target]
        task = options.task or ("regression" if options.loss else None)
        self._task, self._y = read_training_targets(targets, schema, task, options.categorical)
        columns = {name: schema.columns[name] for name in [*features, *options.target]}
        model_schema = replace(schema, columns=columns, targets=list(options.target))
        self._x = Table({name: labelled[name] for name in features}, model_schema)
        self._fit_arguments = self._read_fit_arguments()
        self.model = self._create_model(device_options)
        self._scored_row_numbers = np.asarray(targets[0].row_numbers)
        self._validate_targets(targets, self._y, self._fit_arguments.get("sample_weight", 1.0) > 0)
        self._validation_notes: list[str] = []
        if options.validation_data:
            self._read_validation_file(options.validation_data, read_options, model_schema)

    def fit_model(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*it is a leak", TableWarning)  # The summary reports it.
            self.model.fit(self._x, self._y, **self._fit_arguments)

    def describe_setup(self) -> Iterator[str]:
        options, encoding = self._options, self._file.encoding
        yield f"Read {len(self._table):,} rows{f' of {encoding} text' if encoding else ''}."
        yield from self._notes
        yield from _align_columns([("column", "read as", "missing", "role"), *map(self._describe_column, self._parsed)])
        row_numbers = np.asarray(self._table.columns[options.target[0]].row_numbers)
        yield from describe_unlabelled_rows(self._is_labelled, row_numbers)
        classes = f", {len(np.unique(self._y)):,} classes" if self._task == "classification" else ""
        yield from self._validation_notes
        origin = "" if options.task or options.loss else " (inferred from the target; --task overrides it)"
        yield f"Task: {self._task} of {', '.join(map(repr, options.target))}{classes}{origin}. Seed {options.seed}."

    def describe_results(self) -> Iterator[str]:
        for name, usage in self.model.columns_.items():
            if usage.startswith("ignored"):
                yield f"Column {name!r} was {usage}."
            elif usage == "text":
                yield f"Column {name!r} was used as free text."
        yield str(self.model.summary_)

    def tabulate_predictions(self) -> pl.DataFrame:
        """Return the out-of-fold predictions, or those for the validation file, with the file's row numbers."""
        return tabulate_out_of_fold(self.model, self._scored_row_numbers, self._fit_arguments.get("y_val", self._y))

    def _validate_targets(self, columns: Sequence[Cells], y: Array, is_weighted: Array | bool) -> None:
        """Raise `ValueError` at a target outside the domain of --loss, with its row number in the file."""
        if self._options.loss:
            is_invalid, rule = find_invalid_targets(self._options.loss, y.reshape(len(y), -1))
            for cells, mask in zip(columns, is_invalid.T, strict=True):
                cells.raise_if_any(mask & is_weighted, f"but {rule}.")

    def _read_validation_file(self, path: Path, read_options: ReadOptions, schema: Schema) -> None:
        options, classes = self._options, np.unique(self._y) if self._task == "classification" else None
        file = TableFile(path, read_options, list(schema.columns), is_streaming=False)
        rows = read_labelled_rows(file, path, schema, options.target, classes, options.weight)
        targets = [rows.table.columns[name] for name in options.target]
        self._validate_targets(targets, rows.y, True)
        if classes is not None:
            known = set(classes.tolist())
            is_unknown = np.array([label not in known for label in rows.y.tolist()])
            targets[0].raise_if_any(is_unknown, "but no training row has that class.")
        self._fit_arguments |= {"X_val": rows.table, "y_val": rows.y, "sample_weight_val": rows.weights}
        self._scored_row_numbers = rows.row_numbers
        self._validation_notes = [f"Validating on {len(rows.y):,} rows of {path}.", *file.source.notes, *rows.notes]

    def _describe_column(self, name: str) -> tuple[str, ...]:
        column, (values, is_missing) = self._schema.columns[name], self._parsed[name]
        distinct = f", {len(set(values[~is_missing])):,} different" if column.type == "text" else ""
        role = self._roles.get(name, "input, time" if name == self._options.time else "input")
        return name, f"{column}{distinct}", f"{is_missing.sum():,}", role

    def _create_model(self, device_options: dict[str, Any]) -> TabularModel:
        options = self._options
        if options.class_weight and self._task != "classification":
            raise UsageError("--class-weight is for classification, but the task is regression.")
        metrics = CLASSIFICATION_METRICS if self._task == "classification" else REGRESSION_METRICS
        if options.eval_metric is not None:
            get_choice(f"--eval-metric for {self._task}", options.eval_metric, metrics)
        estimator = TabularClassifier if self._task == "classification" else TabularRegressor
        return estimator(
            **drop_unset(preset=options.preset, time_limit=options.time_limit, cv=options.folds),
            **drop_unset(class_weight=options.class_weight, eval_metric=options.eval_metric),
            **drop_unset(loss=options.loss, quantiles=options.quantiles, tweedie_power=options.tweedie_power),
            categorical=[name for name in options.categorical if name in self._x.columns] or None,
            text=[name for name in options.text if name in self._x.columns] or None,
            random_state=options.seed,
            **device_options,
        )

    def _read_fit_arguments(self) -> dict[str, Any]:
        options, columns, arguments = self._options, self._table.columns, {}
        if options.weight is not None:
            arguments["sample_weight"] = read_weights(columns[options.weight], self._schema, self._is_labelled)
        if (name := options.time) is not None and self._schema.columns[name].type in ("text", "boolean"):
            message = f"but --time needs dates or numbers. Pass --date {name!r} or --numeric {name!r} if they are."
            columns[name].raise_if_any(self._is_labelled, message)
        for option, name in drop_unset(group=options.group, time=options.time).items():
            arguments["groups" if option == "group" else option], is_missing = self._parsed[name]
            columns[name].raise_if_any(self._is_labelled & is_missing, f"but every row needs a --{option}.")
        return {argument: values[self._is_labelled] for argument, values in arguments.items()}


def _resolve_option_names(file: TableFile, options: TableTrainOptions) -> TableTrainOptions:
    """Replace each column name with the file's own form of it."""
    names: dict[str, Any] = {}
    for option in "target", "ignore", "categorical", "text", "numeric", "date":
        names[option] = resolve_names(file, getattr(options, option))
    for option, name in drop_unset(group=options.group, time=options.time, weight=options.weight).items():
        names[option] = file.find_column(name)
    return replace(options, **names)


def _assign_roles(options: TableTrainOptions) -> dict[str, str]:
    """Return the role of each column that is not an input. The time is an input, but can have no other role."""
    single_names = drop_unset(group=options.group, weight=options.weight, time=options.time)
    names_by_option = {"target": options.target, "ignore": options.ignore}
    roles: dict[str, str] = {}
    for option, names in (names_by_option | {option: [name] for option, name in single_names.items()}).items():
        for name in names:
            if roles.setdefault(name, option) != option:
                raise UsageError(f"Column {name!r} is passed both to --{roles[name]} and to --{option}.")
    other_options = dict.fromkeys(options.categorical, "categorical") | roles
    for name in options.text:
        if other_options.get(name, "ignore") != "ignore":
            raise UsageError(f"Column {name!r} is passed both to --{other_options[name]} and to --text.")
    return {name: role for name, role in roles.items() if role != "time"}


def _is_row_index(values: Array) -> bool:
    """pandas and R write one without a name. In a file that is sorted by the target, it would leak the target."""
    return len(set(values)) == len(values) and (values.dtype == object or bool((values % 1 == 0).all()))


def _align_columns(lines: list[tuple[str, ...]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
