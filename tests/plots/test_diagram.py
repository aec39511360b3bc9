import numpy as np
import pytest

import deltaprop as dp
from deltaprop import plots


def test_neuron_labels_match_manual_backpropagation(ax):
    net = dp.Network([2, 2, 1], output="identity", device="numpy")
    net.weights = [[1, 2], [-1, 0]], [[3, 5]]
    plots.network_diagram(net, [2, 1], 10, ax=ax)
    neurons = {text.get_position(): text.get_text() for text in ax.texts if "=" in text.get_text()}
    assert neurons == {
        (0, -0.5): "x = 2",
        (0, 0.5): "x = 1",
        (1, -0.5): "a = 4\nδ = 6",
        (1, 0.5): "a = 0\nδ = 0",
        (2, 0): "a = 12\nδ = 2",
    }
    widest = max(ax.lines, key=lambda line: line.get_linewidth())
    assert widest.get_xydata().tolist() == [[1, 0.5], [2, 0]]


@pytest.mark.parametrize("y", [1, [1], [0, 1], [[0, 1]]])
def test_target_is_a_class_index_or_a_vector(ax, y):
    plots.network_diagram(dp.Network([1, 2], device="numpy"), [0], y, ax=ax)
    assert [text.get_text() for text in ax.texts[-2:]] == ["a = 0.5\nδ = 0.5", "a = 0.5\nδ = -0.5"]


@pytest.mark.parametrize("sizes", [[13, 2], [2] * 9])
def test_large_network_error_states_the_limits(ax, sizes):
    with pytest.raises(ValueError, match="7 layers and 12 inputs"):
        plots.network_diagram(dp.Network(sizes), np.zeros(sizes[0]), 0, ax=ax)


def test_batch_is_rejected(ax):
    with pytest.raises(ValueError, match="one sample"):
        plots.network_diagram(dp.Network([2, 2]), np.eye(2), [0, 1], ax=ax)


def test_input_label_includes_the_normalized_value(ax):
    plots.network_diagram(dp.Network([1, 2], input_shift=4, input_scale=2, device="numpy"), [10], 0, ax=ax)
    assert "x = 10\na = 3" in [text.get_text() for text in ax.texts]


def test_non_finite_weight_is_rejected(ax):
    net = dp.Network([1, 2], device="numpy")
    net.weights[0][0, 0] = np.nan
    with pytest.raises(ValueError, match=r"weights\[0\] contains NaN"):
        plots.network_diagram(net, [1], 0, ax=ax)


def test_biases_z_and_gradients_match_manual_backpropagation(ax):
    net = dp.Network([1, 2, 1], output="identity", device="numpy")
    net.weights, net.biases = ([[4], [-1]], [[3, 5]]), ([-7, 0], [0.5])
    plots.network_diagram(net, [2], 1.5, show_biases=True, show_z=True, show_gradients=True, ax=ax)
    assert [text.get_text() for text in ax.texts] == [
        *("12", "0", "2", "0", "x = 2"),
        *("b = -7\nz = 1\na = 1\nδ = 6", "b = 0\nz = -2\na = 0\nδ = 0", "b = 0.5\nz = 3.5\na = 3.5\nδ = 2"),
    ]
    assert max(ax.lines, key=lambda line: line.get_linewidth()).get_xydata().tolist() == [[0, 0], [1, -0.5]]
