import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn import metrics

from deltaprop import plots


def test_waterfall_leads_from_the_baseline_to_the_prediction(ax):
    plots.waterfall([1, -4, 0, 0.5, 0.25, 10], "abcde", [1, "$x$", 3, 4, 5], max_bars=3, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["b = $x$", "a = 1", "2 other columns"]
    assert [(bar.get_x(), bar.get_width()) for bar in ax.patches] == [(10, -4), (6, 1), (7, 0.75)]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["baseline 10", "prediction 7.75"]


@pytest.mark.parametrize("row_type", [dict, pd.Series])
def test_waterfall_matches_named_values_to_their_columns(ax, row_type):
    plots.waterfall([2, 1, 0, 10], ["area", "town", "id"], row_type({"price": 9, "town": "Ayr", "area": 80}), ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["area = 80", "town = Ayr"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(([[1, 2]], "a"), "Pass one row"), (([np.nan, 2], "a"), "finite"), (([1, 2], "a", [1, 2]), "values has 2")],
)
def test_waterfall_rejects_invalid_arguments(ax, arguments, message):
    with pytest.raises(ValueError, match=message):
        plots.waterfall(*arguments, ax=ax)


def test_ranking_curves_match_scikit_learn_with_ties_and_weights(ax):
    rng = np.random.default_rng(0)
    scores, weights = rng.random(200).round(1), rng.integers(3, size=200)
    y = rng.random(200) < scores
    plots.roc_curve(y, scores, sample_weight=weights, ax=ax)
    expected = metrics.roc_curve(y, scores, sample_weight=weights, drop_intermediate=False)[:2]
    np.testing.assert_allclose(ax.lines[0].get_xydata().T, expected)
    assert ax.lines[0].get_label().endswith(f"{metrics.roc_auc_score(y, scores, sample_weight=weights):.3f}")

    plots.precision_recall_curve(y, scores, sample_weight=weights, ax=ax)
    precision, recall, _ = metrics.precision_recall_curve(y, scores, sample_weight=weights)
    np.testing.assert_allclose(ax.lines[2].get_xydata()[1:].T, [recall[-2::-1], precision[-2::-1]])
    assert ax.lines[2].get_label().endswith(f"{metrics.average_precision_score(y, scores, sample_weight=weights):.3f}")


@pytest.mark.parametrize(("labels", "message"), [([1, 1], "both true and false"), (["a", "b"], "boolean")])
def test_ranking_curves_reject_invalid_labels(ax, labels, message):
    with pytest.raises(ValueError, match=message):
        plots.roc_curve(labels, [0.1, 0.2], ax=ax)


def test_long_labels_are_complete_and_inside_the_figure():
    names = ["customer_average_monthly_spend_last_12_months_in_euros", "Years since the most recent change of address"]
    ax = Figure((5.2, 2), layout="constrained").add_subplot()
    plots.column_importances(dict.fromkeys(names, 1.0), ax=ax).figure.draw_without_rendering()
    for name, label in zip(names, ax.get_yticklabels(), strict=True):
        assert label.get_text().replace("\n", "").replace(" ", "") == name.replace(" ", "")
        assert label.get_window_extent().x0 >= 0
        assert label.get_fontsize() >= 8
