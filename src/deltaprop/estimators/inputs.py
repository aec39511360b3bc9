"""Validate data as scikit-learn does. Its checks cost more than a small call's work, so plain arrays skip them."""

from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import is_regressor
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.validation import _check_sample_weight, validate_data

from deltaprop.backends.ops import Array
from deltaprop.files.tensors import raise_if_masked
from deltaprop.training.samples import validate_sample_weight

# The engine finds NaN and infinity as it reads, which saves a pass over the data.
_CHECKS = {"accept_sparse": "csr", "ensure_all_finite": False}


def is_plain_array(model: Any, X: Any, *, reset: bool = False) -> bool:
    """Return whether a finite `X` would pass scikit-learn's validation unchanged and without a warning."""
    if type(X) is not np.ndarray or X.ndim != 2 or not X.size or X.dtype.kind not in "fiub":
        return False
    return reset or (X.shape[1] == model.n_features_in_ and "feature_names_in_" not in vars(model))


def _is_plain_target(y: Any, n_rows: int) -> bool:
    if type(y) is not np.ndarray or y.shape[:1] != (n_rows,):
        return False
    return y.dtype.kind in "fiubU" if y.ndim == 1 else y.dtype.kind in "fiub" and y.ndim == 2 and y.shape[1] > 1


def validate_inputs(model: Any, X: Any) -> Any:
    if is_plain_array(model, X):
        return X
    raise_if_masked("X", X)
    return validate_data(model, X, reset=False, **_CHECKS)


def validate_samples(model: Any, X: Any, y: Any, *, reset: bool) -> tuple[Any, Any]:
    """Return validated `X` and `y`. With `reset`, store the feature count and names in `model`."""
    if is_plain_array(model, X, reset=reset) and _is_plain_target(y, len(X)):
        if reset:
            vars(model).pop("feature_names_in_", None)
            model.n_features_in_ = X.shape[1]
        return X, y
    raise_if_masked("X", X)
    raise_if_masked("y", y)
    try:
        X, checked = validate_data(
            model, X, y, reset=reset, multi_output=True, y_numeric=is_regressor(model), **_CHECKS
        )
    except ValueError:
        raise_if_non_finite(model, y=y)
        raise
    return X, column_or_1d(checked, warn=True) if checked.shape[1:] == (1,) else checked


def read_sample_weight(sample_weight: Any, X: Any) -> Array | None:
    if sample_weight is None:
        return None
    plain = type(sample_weight) is np.ndarray and sample_weight.shape == X.shape[:1] and sample_weight.dtype.kind == "f"
    if not (plain and 0 < sample_weight.max() < np.inf):
        raise_if_masked("sample_weight", sample_weight)
        sample_weight = _check_sample_weight(sample_weight, X, dtype=np.float64)
    return validate_sample_weight("sample_weight", sample_weight, X.shape[0])


def validate_score_targets(y: Any, sample_weight: Any) -> None:
    """scikit-learn's metrics would score the data under a mask."""
    raise_if_masked("y", y)
    raise_if_masked("sample_weight", sample_weight)


def raise_if_non_finite(model: Any, **arrays: Any) -> None:
    """If an array has NaN or infinity, raise scikit-learn's error, with the row added."""
    for name, values in arrays.items():
        array: Any = values.tocoo() if issparse(values) else np.asarray(values)
        if array.dtype.kind != "f" or not array.ndim:
            continue
        try:
            assert_all_finite(array, estimator_name=type(model).__name__, input_name=name)
        except ValueError as error:
            rows = array.row[~np.isfinite(array.data)] if issparse(array) else np.nonzero(~np.isfinite(array))[0]
            raise ValueError(f"{error}\nThe first value of {name} that is not finite is in row {rows.min()}.") from None
