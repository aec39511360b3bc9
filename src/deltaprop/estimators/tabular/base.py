"""What the classifier and the regressor share: parameters, `fit`, reading a table to predict on, and saving."""

import math
import os
import time as clock
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import compress
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from deltaprop.backends import DEVICES
from deltaprop.backends.ops import Array
from deltaprop.estimators.checks import check_metadata
from deltaprop.estimators.tabular import saving
from deltaprop.estimators.tabular.background import get_background_values
from deltaprop.estimators.tabular.columns import Category, Ignored
from deltaprop.estimators.tabular.contributions import ParsedRows, compute_contributions
from deltaprop.estimators.tabular.encoding import DeclaredUsage, Encoding
from deltaprop.estimators.tabular.ensemble import Ensemble
from deltaprop.estimators.tabular.fast_path import MAX_FAST_PATH_ROWS
from deltaprop.estimators.tabular.fitting import MAX_COLUMNS, EnsembleFitter, FitResult
from deltaprop.estimators.tabular.frames import Frame
from deltaprop.estimators.tabular.presets import PRESETS
from deltaprop.estimators.tabular.rows import Rows
from deltaprop.estimators.tabular.tasks import Task
from deltaprop.estimators.tabular.validation_set import ValidationSet, name_validation_errors
from deltaprop.files.tables.cells import Cells
from deltaprop.files.tables.options import warn
from deltaprop.files.tables.schema import Schema
from deltaprop.serialization.archive import write_archive
from deltaprop.serialization.codec import SerializableModel
from deltaprop.training.locking import get_training_lock
from deltaprop.validation import validate_choice, validate_n_jobs


@dataclass(eq=False, repr=False, kw_only=True)
class BaseTabular(SerializableModel, BaseEstimator, ABC):  # type: ignore[misc]
    """A subclass defines how the target is read and encoded."""

    preset: str = "default"
    time_limit: float | None = None
    cv: Any = None
    categorical: Sequence[str | int] | None = None
    text: Sequence[str | int] | None = None
    metadata: Any = None
    random_state: int | np.random.RandomState | None = None
    progress: bool | None = None
    device: str = "cpu"
    n_jobs: int | None = None

    _model_type: ClassVar[str]
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "preset": [StrOptions(set(PRESETS))],
        "time_limit": [Interval(Real, 0, None, closed="right"), None],
        "cv": ["cv_object"],
        "categorical": ["array-like", None],
        "text": ["array-like", None],
        "metadata": "no_validation",
        "random_state": ["random_state"],
        "progress": ["boolean", None],
        "device": [str],
        "n_jobs": [Integral, None],
    }

    @abstractmethod
    def _read_target(self, y: Any, row_count: int) -> tuple[Any, Array]:
        """Return y in the form that `_fit_target` takes, and the mask of rows that have a target."""

    @abstractmethod
    def _fit_target(self, y: Any, rows: Rows) -> tuple[Task, Array, Rows]:
        """Return the task, the kept rows' encoded targets, and the rows with any class weights."""

    @abstractmethod
    def _encode_validation_target(self, y: Any, rows: Rows, task: Task, training_rows: Rows) -> tuple[Array, Rows]:
        """Return the kept rows' targets in the encoding of `task`, and the rows with any class weights."""

    @abstractmethod
    def _get_target_attributes(self, fitted: FitResult) -> dict[str, Any]:
        """Return the fitted attributes that depend on the task."""

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        time: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Infer the schema and train the ensemble. Ctrl-C is raised again once the model has its best weights so far.

        Args:
            X: A data frame, a dict of columns, a list of records or an array.
            y: The targets. Rows without one are dropped, with a warning.
            sample_weight: A non-negative weight for each row.
            groups: Rows with the same value are held out together.
            time: A date or a number for each row. Each fold is scored by a member that trained on earlier rows alone,
                and with `groups`, on other groups.
            X_val: A validation set, in place of cross-validation. Every member trains on all of X, and these rows
                determine early stopping, calibration, intervals, importances and the `oof_` attributes.
            y_val: The targets of `X_val`.
            sample_weight_val: The weights of `X_val`.

        Returns:
            The model.

        Raises:
            ValueError: If an argument or a parameter is invalid. The model is then unchanged.
        """
        if (X_val is None) != (y_val is None) or (X_val is None and sample_weight_val is not None):
            raise ValueError("A validation set needs both X_val and y_val.")
        conflicts = [name for name, v in {"cv": self.cv, "groups": groups, "time": time}.items() if v is not None]
        if X_val is not None and conflicts:
            raise ValueError(f"X_val replaces the folds, so {conflicts[0]} must be None.")
        with get_training_lock(self):
            validation = None if X_val is None else (X_val, y_val, sample_weight_val)
            return self._fit(X, y, sample_weight, groups, time, validation)

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, time: Any, validation: tuple[Any, Any, Any] | None
    ) -> Self:
        start_time = clock.monotonic()
        self._check_parameters()
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        frame = Frame(X)
        if len(frame.names) > MAX_COLUMNS and not frame.is_wide_sparse:
            raise ValueError(f"The table has {len(frame.names):,} columns, but the limit is {MAX_COLUMNS:,}.")
        usages = self._resolve_usages(frame)
        y, has_target = self._read_target(y, frame.row_count)
        task, targets, rows = self._fit_target(y, Rows.from_arguments(has_target, sample_weight, groups, time))
        with name_validation_errors():
            validation_set = self._read_validation_set(*validation, frame, task, rows) if validation else None
        rng = np.random.default_rng(check_random_state(self.random_state).randint(1 << 31, size=4))
        preset, time_limit = PRESETS[self.preset], self.time_limit or math.inf
        fitter = EnsembleFitter(preset, self.cv, start_time, time_limit, rng, self.device, self.n_jobs, self.progress)
        fitted = fitter.fit(frame.read_table(), usages, rows, task, targets, validation_set)
        self._set_fitted_attributes(fitted, frame.has_names)
        if fitter.interruption:
            raise fitter.interruption
        return self

    def _read_validation_set(
        self, X: Any, y: Any, sample_weight: Any, training_frame: Frame, task: Task, training_rows: Rows
    ) -> ValidationSet:
        frame = Frame(X, training_frame.schema.missing if training_frame.schema else ())
        y, has_target = self._read_target(y, frame.row_count)
        rows = Rows.from_arguments(has_target, sample_weight, None, None)
        targets, rows = self._encode_validation_target(y, rows, task, training_rows)
        return ValidationSet(partial(self._read_used_columns, frame, training_frame.has_names), rows, targets)

    def _check_parameters(self) -> None:
        self._validate_params()
        validate_choice("device", self.device, DEVICES)
        validate_n_jobs(self.n_jobs)
        check_metadata(self.metadata)

    def _resolve_usages(self, frame: Frame) -> dict[str, DeclaredUsage]:
        categorical, text = self._resolve_columns("categorical", frame), self._resolve_columns("text", frame)
        if both := categorical & text:
            raise ValueError(f"Column {min(both)!r} is in both categorical and text. List it in only one.")
        if frame.is_wide_sparse and (categorical or text):
            raise ValueError(f"categorical and text must be None for a sparse X of {len(frame.names):,} columns.")
        return {name: "text" if name in text else "category" for name in categorical | text}

    def _resolve_columns(self, parameter: str, frame: Frame) -> set[str]:
        """Return the names that `parameter` selects by name, by index or as a mask."""
        selectors = [] if (value := getattr(self, parameter)) is None else list(value)
        if any(isinstance(c, bool | np.bool_) for c in selectors):
            if len(selectors) != len(frame.names) or np.asarray(selectors).dtype != bool:
                raise ValueError(f"{parameter} as a mask needs a boolean for each of the {len(frame.names)} columns.")
            return set(compress(frame.names, selectors))
        if outside := [c for c in selectors if isinstance(c, Integral) and not 0 <= int(c) < len(frame.names)]:
            raise ValueError(f"{parameter} lists column {outside[0]}, but X has {len(frame.names)} columns.")
        names = [frame.names[c] if isinstance(c, int | np.integer) else c for c in selectors]
        return {frame.names[frame.find_index(name, f"{parameter} is invalid: X has no column")] for name in names}

    def _set_fitted_attributes(self, fitted: FitResult, has_names: bool) -> None:
        columns, summary = fitted.ensemble.encoding.columns, fitted.summary
        self._fitted = fitted
        self.__dict__.pop("feature_names_in_", None)
        if has_names:
            self.feature_names_in_ = np.array([column.name for column in columns], object)
        self.n_features_in_ = fitted.ensemble.encoding.feature_count
        self.columns_ = {column.name: column.usage for column in columns}
        self.categories_ = {column.name: column.keys for column in columns if isinstance(column, Category)}
        self.summary_ = summary
        self.oof_score_, self.baseline_score_ = (
            scores.get(fitted.ensemble.task.score_name, math.nan)
            for scores in (summary.scores, summary.baseline_scores)
        )
        self.importances_, self.leaks_ = summary.importances, summary.leaks
        self.feature_importances_ = np.array(
            [0.0 if isinstance(c, Ignored) else summary.importances.get(c.name, np.nan) for c in columns]
        )
        self.oof_rows_, self.oof_weights_ = fitted.out_of_fold.rows, fitted.out_of_fold.weights
        self.__dict__.update(self._get_target_attributes(fitted))

    @property
    def schema_(self) -> Schema:
        """The type and format of each training column, with which every later table is read."""
        return self._fitted.ensemble.encoding.schema

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def predict_contributions(self, X: Any, background: Any = None) -> Array:
        """Split each prediction into a contribution of each column and a baseline, by backpropagation (Deep SHAP).

        They sum to `predict` for a regressor, to the log-odds of `classes_[1]` for two classes, and to each class's
        log-probability for more. They approximate interventional Shapley values.

        Args:
            X: The rows to explain, as `predict` takes them.
            background: The rows to compare with, whose mean prediction is the baseline. The time is proportional to
                their number. By default, 32 synthetic rows that summarise the training data.

        Returns:
            (rows, columns + 1), in the order of `columns_` and with the baseline last. With more than two classes, or
            a y that had columns, (rows, classes or targets, columns + 1).
        """
        ensemble = self._get_ensemble()
        background_rows = get_background_values(ensemble) if background is None else self._parse_rows(background)
        device, n_jobs = validate_choice("device", self.device, DEVICES), validate_n_jobs(self.n_jobs)
        return compute_contributions(ensemble, self._parse_rows(X), background_rows, device, n_jobs)

    def _get_ensemble(self) -> Ensemble:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self._fitted.ensemble

    def _predict_outputs(self, X: Any, reduce_outputs: Callable[[Array], Array] = np.asarray) -> Array:
        """Return the ensemble's outputs, in the networks' units."""
        device, n_jobs = validate_choice("device", self.device, DEVICES), validate_n_jobs(self.n_jobs)
        return self._get_ensemble().predict(*self._parse_rows(X), device, n_jobs, reduce_outputs)

    def _parse_rows(self, X: Any) -> ParsedRows:
        ensemble, had_names = self._fitted.ensemble, "feature_names_in_" in vars(self)
        frame, encoding = Frame(X, self.schema_.missing), ensemble.encoding
        if had_names and frame.has_names and frame.row_count <= MAX_FAST_PATH_ROWS:
            return ensemble.fast_path_reader.read_values(frame), frame.row_count
        return encoding.read_values(self._read_used_columns(frame, had_names, encoding)), frame.row_count

    def _read_cells(self, X: Any) -> list[Cells]:
        """Return the used columns of `X`."""
        frame, had_names = Frame(X, self.schema_.missing), "feature_names_in_" in vars(self)
        return self._read_used_columns(frame, had_names, self._fitted.ensemble.encoding)

    def _read_used_columns(self, frame: Frame, had_names: bool, encoding: Encoding) -> list[Cells]:
        """Match columns by name if both tables have names, and else by index. By name, ignored ones may be absent."""
        names = [column.name for column in encoding.columns]
        is_matched_by_name = frame.schema is not None or (had_names and frame.has_names)
        if not (is_matched_by_name or had_names or frame.is_array) and frame.names != names:
            is_matched_by_name = set(frame.names) == set(names)
            if is_matched_by_name:
                warn("X has its column labels in another order than in training, so they are matched by label.")
        if is_matched_by_name:
            return [frame.read_column(frame.find_index(column.name), column.name) for column in encoding.used]
        if len(frame.names) != encoding.feature_count:
            raise ValueError(
                f"X has {len(frame.names)} features, but {type(self).__name__} is expecting "
                f"{encoding.feature_count} features as input."
            )
        if encoding.sparse_block:
            dense = (
                frame.read_column(int(column.name.removeprefix("x")), column.name) for column in encoding.used[:-1]
            )
            return [*dense, frame.read_sparse()]
        if had_names:
            warn("X has no column names, so its columns are taken to be in the order of feature_names_in_.")
        return [frame.read_column(i, c.name) for i, c in enumerate(encoding.columns) if not isinstance(c, Ignored)]

    _excluded_attributes = "_fitted", "summary_"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, for `deltaprop.load`, with a sample of at most 5,000 out-of-fold rows.

        Args:
            path: The output file. An existing file is replaced atomically.

        Raises:
            ValueError: If the model is not fitted, or has a value that a file cannot store.
        """
        config, arrays = self.state()
        arrays |= saving.serialize_out_of_fold(self._fitted.out_of_fold.stored_sample)
        write_archive(path, self._model_type, config, arrays)

    def state(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Export everything except `device`, `n_jobs` and a splitter in `cv`.

        Returns:
            A JSON-compatible config and named arrays, for `from_state`.

        Raises:
            NotFittedError: If the model is not fitted.
        """
        check_is_fitted(self)
        parameters = {field.name: getattr(self, field.name) for field in fields(self)}
        config, arrays = saving.serialize_fit(self._fitted)
        return config | saving.serialize_parameters(parameters) | {
            "has_names": "feature_names_in_" in vars(self)
        }, arrays

    @classmethod
    def from_state(
        cls, config: Mapping[str, Any], arrays: Mapping[str, Array], *, device: str = "cpu", n_jobs: int | None = None
    ) -> Self:
        """Restore a model from the result of `state`.

        Args:
            config: The config from `state`.
            arrays: The arrays from `state`.
            device: "cpu", "cuda" or "numpy".
            n_jobs: The maximum number of threads.

        Returns:
            The model.

        Raises:
            ValueError: If the arrays do not match the config.
        """
        model = cls(**saving.deserialize_parameters(config), device=device, n_jobs=n_jobs)
        model._set_fitted_attributes(saving.deserialize_fit(config, arrays), config["has_names"])
        return model

    def _get_restore_options(self) -> dict[str, Any] | None:
        return {} if self.__sklearn_is_fitted__() else None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags
