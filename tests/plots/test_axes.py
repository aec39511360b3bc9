import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest

import deltaprop as dp

NET = dp.Network([2, 2, 2], seed=0, device="numpy")
AUTOENCODER = dp.SparseAutoencoder(2, dp.TopK(1), max_iter=1, device="numpy", random_state=0).fit(np.eye(4))
PLOT_ARGUMENTS = {
    "calibration": ([1], [[0.5, 0.5]]),
    "column_importances": ({"a": 0.0},),
    "firing_rates": ([0.0],),
    "latent_tiles": (AUTOENCODER,),
    "precision_recall_curve": ([0, 1], [0.5, 0.5]),
    "roc_curve": ([0, 1], [0.5, 0.5]),
    "waterfall": ([0.0, 0.0], ["a"]),
    "residuals": ([1.0], [1.0]),
    "top_images": (AUTOENCODER, np.eye(4)),
    "training_log": (AUTOENCODER.history_, "dead_fraction"),
    "confusion_matrix": ([0, 1], [1, 1]),
    "learning_curves": (dp.History([1.0]),),
    "learning_speed": (dp.History([1.0], delta_norm=[[0.0, 0.0]]),),
    "network_diagram": (NET, [0, 0], 1),
    "strongest_paths": (dp.explain(NET, [0, 0], 1, weight=(0, 0, 0)),),
    "weight_matrix": (np.zeros((1, 1)),),
    "weight_tiles": (np.eye(4),),
}


@pytest.mark.parametrize("name", dp.plots.__all__)
def test_plot_draws_on_ax_or_creates_a_figure(ax, name):
    plt.switch_backend("agg")
    plot, open_figures = getattr(dp.plots, name), plt.get_fignums()
    assert plot(*PLOT_ARGUMENTS[name], ax=ax) is ax
    assert ax.has_data()
    assert plt.get_fignums() == open_figures

    figure = plot(*PLOT_ARGUMENTS[name]).figure
    assert figure is plt.gcf()
    figure.draw_without_rendering()  # Warns if the constrained layout collapses.
    plt.close(figure)


def test_plots_attribute_is_imported_lazily():
    subprocess.run([sys.executable, "-c", "import deltaprop as dp; dp.plots.weight_tiles"], check=True)
