import numpy as np
import pytest
from sklearn import metrics

from deltaprop import plots


def get_tick_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def test_true_classes_are_the_rows_and_zeros_are_blank(ax):
    plots.confusion_matrix(["a", "a", "a", "b"], ["a", "b", "b", "b"], ax=ax)
    assert {text.get_position(): text.get_text() for text in ax.texts} == {(0, 0): "1", (1, 0): "2", (1, 1): "1"}
    assert get_tick_labels(ax) == ["a", "b"]


def test_hundred_classes_match_scikit_learn_with_subsampled_ticks(ax):
    labels, predictions = np.random.default_rng(0).integers(100, size=(2, 3000))
    plots.confusion_matrix(labels.astype(np.uint8), predictions.astype(float), ax=ax)
    np.testing.assert_array_equal(ax.images[0].get_array(), metrics.confusion_matrix(labels, predictions))
    assert not ax.texts
    assert get_tick_labels(ax) == [str(n) for n in range(0, 100, 4)]


def test_class_without_samples_keeps_its_row_and_column(ax):
    plots.confusion_matrix([0, 2], [2, 2], ["owl", "cat", "eel"], ax=ax)
    assert ax.images[0].get_array().tolist() == [[0, 0, 1], [0, 0, 0], [0, 0, 1]]
    assert get_tick_labels(ax) == ["owl", "cat", "eel"]


def test_class_names_are_literal_text_and_wrapped(ax):
    plots.confusion_matrix([0], [1], ["$\\frac{$", "two\nlines", "first" + "-" * 300 + "last"], ax=ax)
    ax.figure.draw_without_rendering()
    labels = [label.replace("\n", "") for label in get_tick_labels(ax)]
    assert labels == ["$\\frac{$", "two lines", "first" + "-" * 300 + "last"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1], np.eye(2)), "argmax"),
        (([], []), "shapes"),
        ((["owl"], [0]), "numeric and the other is not"),
        (([0, 1], [0.2, 0.9]), "fractions"),
        (([0, -1], [0, 1], ["owl", "cat"]), "from 0 to 1"),
    ],
)
def test_invalid_labels_are_rejected(ax, arguments, message):
    with pytest.raises(ValueError, match=message):
        plots.confusion_matrix(*arguments, ax=ax)
