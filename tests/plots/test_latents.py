import numpy as np
import pytest

import deltaprop as dp
from deltaprop import plots

BACKGROUND = np.nan
# Latent 0 is the first pixel, and latent 1 the second.
MODEL = dp.SparseAutoencoder.from_weights(
    dp.L1(), np.eye(2, 3), [0, 0], [[0, 0, 1], [0, -1, 0]], [0, 0, 0], device="numpy"
)
X = np.array([[1, 0, 2], [4, 0, 1], [0, 3, 0], [2, -2, 0]], np.float32)


def get_tile_grid(ax):
    return ax.images[0].get_array().filled(BACKGROUND)


def test_histogram_has_active_latents_and_title_counts_dead_ones(ax):
    plots.firing_rates([0, 0, 1e-5, 0.02, 0.02, 1], ax=ax)
    bars = [(bar.get_x(), bar.get_x() + bar.get_width(), bar.get_height()) for bar in ax.patches if bar.get_height()]
    assert [count for *_, count in bars] == [1, 2, 1]
    assert bars[1][0] < 0.02 < bars[1][1]
    assert "2 of 6" in ax.get_title()


@pytest.mark.parametrize("rates", [[], [2], [np.nan], [[0.5]]])
def test_rates_must_be_a_vector_of_fractions(ax, rates):
    with pytest.raises(ValueError, match="from 0 to 1"):
        plots.firing_rates(rates, ax=ax)


@pytest.mark.parametrize(("of", "tile"), [("encoder", [0, 1, 0]), ("decoder", [0, -1, 0])])
def test_tiles_show_the_selected_matrix_and_latents(ax, of, tile):
    assert get_tile_grid(plots.latent_tiles(MODEL, of, (1, 3), latents=[1], ax=ax)).tolist() == [tile]
    assert ax.get_title() == f"{of.title()} weights of 1 of the 2 latents"


def test_top_images_are_sorted_by_activation_and_padded(ax):
    plots.top_images(MODEL, [X[:1], X[1:]], [1, 0], (1, 3), n=2, ax=ax)
    np.testing.assert_array_equal(
        get_tile_grid(ax), [[0, 1, 0, *[BACKGROUND] * 4], [BACKGROUND] * 7, [1, 0, 0.25, BACKGROUND, 1, 0, 0.5]]
    )
    assert [label.get_text() for label in ax.get_yticklabels()] == ["1", "0"]


@pytest.mark.parametrize(
    ("data", "latents", "message"),
    [(X, [2], "from 0 to 1"), (X, [-1], "from 0 to 1"), (X, [], "from 0 to 1"), (iter([X]), [0], "twice")],
)
def test_top_images_rejects_invalid_latents_and_iterators(ax, data, latents, message):
    with pytest.raises(ValueError, match=message):
        plots.top_images(MODEL, data, latents, (1, 3), ax=ax)
