import numpy as np

import deltaprop as dp
from deltaprop import plots
from deltaprop.layers import Dense, Residual


def test_each_line_runs_through_its_neurons_to_its_term(ax):
    net = dp.Network([2, 1, 2, 2], activation="identity", output="identity")
    net.weights = [[0, 1]], [[1], [2]], [[1, -3], [4, 1]]  # The outputs are -5 and 6.
    plots.strongest_paths(dp.explain(net, [0, 1], [0, 0], weight=(0, 0, 1)), ax=ax)

    def get_label_at(line, column):
        height = np.interp(column, *line.get_data())
        boxes = [box.get_bbox() for box in ax.patches if box.get_bbox().contains(column, height)]
        is_near = boxes[0].contains if boxes else (lambda x, y: x > column and y == height)
        (text,) = (text.get_text() for text in ax.texts if is_near(*text.get_position()))
        return text

    by_width = sorted(ax.lines, key=lambda line: -line.get_linewidth())
    assert [[get_label_at(line, column) for column in range(5)] for line in by_width] == [
        ["1", "0", "1", "0", "+30"],
        ["1", "0", "0", "1", "+24"],
        ["1", "0", "1", "1", "+12"],
        ["1", "0", "0", "0", "-5"],
    ]


def test_title_reports_truncation_to_25_paths(ax):
    net = dp.Network([1, 1, 10, 10], activation="tanh", seed=0)
    plots.strongest_paths(dp.explain(net, [1], 0, weight=(0, 0, 0), top=None), ax=ax)
    assert len(ax.lines) == 25
    assert "25 of 100" in ax.get_title()


def test_bias_and_skipped_layer_are_labeled(ax):
    net = dp.Network.from_layers([Dense(1), Residual([Dense(1)]), Dense(1)], 1, seed=0)
    plots.strongest_paths(dp.explain(net, [1], 2, bias=(0, 0)), ax=ax)
    labels = {(text.get_position()[0], text.get_text()) for text in ax.texts}
    assert {(0, "+1"), (2, "skip"), (2, "0")} <= labels
    assert "∂C/∂b" in ax.get_title()
    assert "biases[0][0]" in ax.get_title()
