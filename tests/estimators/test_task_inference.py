import numpy as np
import pytest

from deltaprop.estimators.task_inference import check_class_labels, infer_task


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        pytest.param(["a", "b", "c"], "classification", id="strings"),
        pytest.param([0, 1, 2], "classification", id="one row a class"),
        pytest.param([-1.0, 1.0], "classification", id="integer floats"),
        pytest.param(np.arange(1000) % 100, "classification", id="a hundred classes"),
        pytest.param(np.arange(1000) % 100.0, "regression", id="ages as floats"),
        pytest.param(np.arange(1000) * 500, "regression", id="prices"),
        pytest.param([0.5, 1.0], "regression", id="fractions"),
        pytest.param([1e30, 2e30], "regression", id="huge floats"),
        pytest.param([[0, 1], [1, 0]], "classification", id="one-hot rows"),
        pytest.param([[0, 1], [1, 1]], "regression", id="multilabel"),
        pytest.param([[0, 2], [1, 0]], "regression", id="counts"),
        pytest.param([[0.5, 0.5], [1, 0]], "regression", id="probabilities"),
    ],
)
def test_task_is_inferred_from_the_labels(labels, task):
    assert infer_task(np.array(labels)) == task


@pytest.mark.parametrize("mean", [0.5, 1, 3])
@pytest.mark.parametrize("row_count", [1000, 100_000])
def test_counts_with_a_long_tail_are_regression(mean, row_count):
    assert infer_task(np.random.default_rng(0).poisson(mean, row_count)) == "regression"


@pytest.mark.parametrize(
    "frequencies",
    [[100] * 10, [700, 200, 70, 30], [900, 90, 10], [500, 5, 300, 8, 200, 4], 5000 * 0.6 ** np.arange(10)],
)
def test_class_codes_from_zero_are_classification(frequencies):
    assert infer_task(np.arange(len(frequencies)).repeat(np.array(frequencies, int))) == "classification"


def test_continuous_labels_are_not_classes_but_ratings_are():
    check_class_labels(np.arange(100) % 10 / 2, "y")
    with pytest.raises(ValueError, match="y is continuous, with 30 different values"):
        check_class_labels(np.linspace(0, 1, 30), "y")
