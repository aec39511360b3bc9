import numpy as np
import pytest

import deltaprop as dp
from deltaprop import plots


def get_curves(ax):
    return {line.get_label(): line.get_xydata().tolist() for line in ax.lines}


def test_learning_curves_count_epochs_from_one(ax):
    plots.learning_curves(dp.History([3.0, 2.0], [4.0, 1.0]), ax=ax)
    assert get_curves(ax) == {"training": [[1, 3], [2, 2]], "validation": [[1, 4], [2, 1]]}


def test_accuracy_is_drawn_on_request(ax):
    plots.learning_curves(dp.History([3.0, 2.0], [4.0, 1.0], [0.5, 0.75]), "accuracy", ax=ax)
    assert get_curves(ax) == {"validation": [[1, 0.5], [2, 0.75]]}


@pytest.mark.parametrize(("costs", "scale"), [([2, 1], "linear"), ([2, np.nan, 0.01], "log"), ([2, 0.01, 0], "linear")])
def test_cost_axis_is_logarithmic_if_positive_values_span_a_decade(ax, costs, scale):
    assert plots.learning_curves(dp.History(costs), ax=ax).get_yscale() == scale


def test_isolated_point_has_a_marker(ax):
    (line,) = plots.learning_curves(dp.History([1.0, np.nan, 2.0, 3.0]), ax=ax).lines
    assert line.get_marker() == "o"
    assert line.get_markevery().tolist() == [True, False, False, False]


@pytest.mark.parametrize("name", ["delta_norm", "gradient_norm", "saturated", "dead"])
def test_learning_speed_has_a_curve_for_each_layer(ax, name):
    plots.learning_speed(dp.History([1.0, 1.0], **{name: [[0.1, 0.2], [0.3, 0.4]]}), name, ax=ax)
    assert get_curves(ax) == {"layer 0": [[1, 0.1], [2, 0.3]], "layer 1": [[1, 0.2], [2, 0.4]]}


def test_color_bar_replaces_the_legend_for_many_layers(ax):
    plots.learning_speed(dp.History([1.0], delta_norm=[[1.0] * 30]), ax=ax)
    assert ax.get_legend() is None
    assert ax.figure.axes[1].get_ylabel() == "layer"


def test_missing_metric_error_names_the_fit_option(ax):
    with pytest.raises(ValueError, match="Fit the network"):
        plots.learning_curves(dp.History(), ax=ax)
    with pytest.raises(ValueError, match="validation="):
        plots.learning_curves(dp.History([1.0]), "accuracy", ax=ax)
    with pytest.raises(ValueError, match="record_layers=True"):
        plots.learning_speed(dp.History([1.0]), ax=ax)


@pytest.mark.parametrize("plot", [plots.learning_curves, plots.learning_speed])
def test_network_argument_error_suggests_its_history(ax, plot):
    with pytest.raises(TypeError, match=r"net\.history"):
        plot(dp.Network([1, 2]), ax=ax)


LOG = dp.History(
    [30.0, 2.0], steps=[100, 150], explained_variance=[0.5, 0.75], l0=[9.0, 8.0], dead_fraction=[0.0, 0.25]
)


@pytest.mark.parametrize(
    ("of", "values"),
    [("cost", (30, 2)), ("explained_variance", (0.5, 0.75)), ("l0", (9, 8)), ("dead_fraction", (0, 0.25))],
)
def test_training_log_is_drawn_at_its_steps(ax, of, values):
    assert get_curves(plots.training_log(LOG, of, ax=ax)) == {of: [[100, values[0]], [150, values[1]]]}
    assert ax.get_xlim()[1] > 150
    assert ax.get_ylim()[0] < min(values) < max(values) < ax.get_ylim()[1]


def test_training_log_rejects_other_types_and_empty_logs(ax):
    with pytest.raises(TypeError, match="history_, not list"):
        plots.training_log([1.0], ax=ax)
    with pytest.raises(ValueError, match="no entries"):
        plots.training_log(dp.History(), ax=ax)
