import numpy as np
import pytest

from deltaprop import plots


def test_bars_are_sorted_and_leakage_is_highlighted(ax):
    plots.column_importances({"a": -0.1, "$\\frac{$": 0.9, "c": 0.3}, {"c": 0.99}, ax=ax)
    assert [bar.get_width() for bar in ax.patches] == [0.9, 0.3, -0.1]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$\\frac{$", "c", "a"]
    first, leak, last = (bar.get_facecolor() for bar in ax.patches)
    assert first == last != leak
    ax.figure.draw_without_rendering()  # Fails if a name is parsed as mathtext.


def test_title_reports_truncation_to_twenty_columns(ax):
    plots.column_importances({str(n): n for n in range(50)}, ax=ax)
    assert [bar.get_width() for bar in ax.patches] == [*range(49, 29, -1)]
    assert "20 of 50" in ax.get_title()


@pytest.mark.parametrize(("importances", "error"), [([0.5], TypeError), ({}, ValueError), ({"a": np.nan}, ValueError)])
def test_importances_must_map_names_to_finite_numbers(ax, importances, error):
    with pytest.raises(error, match="importances must"):
        plots.column_importances(importances, ax=ax)
