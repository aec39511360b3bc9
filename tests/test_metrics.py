import numpy as np
import pytest
from sklearn import metrics as reference

from deltaprop import metrics


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_metrics_match_scikit_learn(seed, is_weighted):
    rng = np.random.default_rng(seed)
    weights = rng.lognormal(size=60) if is_weighted else None
    positive, y = rng.integers(9, size=60) / 8, rng.integers(2, size=60)  # With ties, zeros and ones.
    probabilities = np.column_stack([1 - positive, positive])
    for function, expected in {
        metrics.compute_accuracy: reference.accuracy_score(y, positive > 0.5, sample_weight=weights),
        metrics.compute_log_loss: reference.log_loss(y, probabilities, sample_weight=weights),
        metrics.compute_brier_score: 2 * reference.brier_score_loss(y, positive, sample_weight=weights),
        metrics.compute_auc: reference.roc_auc_score(y, positive, sample_weight=weights),
    }.items():
        assert function(probabilities, y, weights) == pytest.approx(expected), function.__name__
    predictions, targets = rng.integers(256, size=(2, 60, 3), dtype=np.uint8)
    for function, oracle in {
        metrics.compute_rmse: reference.root_mean_squared_error,
        metrics.compute_mae: reference.mean_absolute_error,
        metrics.compute_r2: reference.r2_score,
    }.items():
        expected = oracle(targets / 1, predictions / 1, sample_weight=weights, multioutput="raw_values")
        assert function(predictions, targets, weights) == pytest.approx(expected), function.__name__


def test_huge_errors_do_not_overflow():
    assert metrics.compute_rmse(np.zeros((2, 1)), np.array([[3e200], [-3e200]])) == pytest.approx([3e200])


def test_undefined_metrics_are_null_in_json():
    scores = {
        "R2": metrics.compute_r2(np.array([[0, 0], [0, 1]]), np.array([[0.1, 0], [0.1, 1]])),
        "AUC": np.array([metrics.compute_auc(np.eye(2), np.array([1, 1]))]),
    }
    assert metrics.to_json_scores(scores) == {"r2": [None, 1], "auc": None}
