import numpy as np
import pytest
from scipy.stats import binomtest

from deltaprop import plots


def get_points(ax, label):
    return next(line.get_xydata() for line in ax.lines if line.get_label() == label)


def test_binary_calibration_uses_the_second_class_and_wilson_intervals(ax):
    confidence, labels = np.repeat([0.1, 0.9], [33, 7]), np.repeat(["$y", "n", "$y"], [3, 30, 7])
    plots.calibration(labels, np.column_stack([1 - confidence, confidence]), ["n", "$y"], ax=ax)
    np.testing.assert_allclose(get_points(ax, "model"), [[0.1, 3 / 33], [0.9, 1]])
    expected = [binomtest(*counts).proportion_ci(method="wilson") for counts in ((3, 33), (7, 7))]
    np.testing.assert_allclose([ends[:, 1] for ends in ax.collections[0].get_segments()], expected, atol=1e-4)


def test_multiclass_calibration_uses_the_top_class_and_sample_weights(ax):
    probabilities = [[0.6, 0.3, 0.1], [0.1, 0.3, 0.6], [0, 1, 0]]
    plots.calibration([0, 1, 0], probabilities, sample_weight=[3, 1, 0], ax=ax)
    np.testing.assert_allclose(get_points(ax, "model"), [[0.6, 0.75]])


@pytest.mark.parametrize(
    ("labels", "probabilities", "options", "message"),
    [
        ([0, 1], [0.2, 0.7], {}, "rows, classes"),
        ([0], [[-3, 2]], {}, "from 0 to 1"),
        (["yes"], [[0.5, 0.5]], {}, "model.classes_"),
        ([0], [[0.5, 0.5]], {"sample_weight": [0]}, "zero for every row"),
    ],
)
def test_calibration_rejects_invalid_arguments(ax, labels, probabilities, options, message):
    with pytest.raises(ValueError, match=message):
        plots.calibration(labels, probabilities, **options, ax=ax)


def test_residual_is_target_minus_prediction(ax):
    plots.residuals([[3], [1]], [[2], [4]], ax=ax)
    assert sorted(ax.collections[0].get_offsets().tolist()) == [[2, 1], [4, -3]]


def test_mean_residual_uses_all_rows_when_points_are_subsampled(ax):
    predictions = np.tile([1.0, 2.0], 4000)
    plots.residuals(predictions * np.repeat([2, 4], 4000), predictions, ax=ax)
    assert len(ax.collections[0].get_offsets()) == 5000
    np.testing.assert_allclose(get_points(ax, "mean"), [[1, 2], [2, 4]])


@pytest.mark.parametrize(
    ("targets", "predictions", "message"),
    [([1, 2], [1], "shapes"), (np.eye(2), np.eye(2), "one column"), ([1, np.nan], [1, 2], "row 1")],
)
def test_residuals_rejects_invalid_arguments(ax, targets, predictions, message):
    with pytest.raises(ValueError, match=message):
        plots.residuals(targets, predictions, ax=ax)
