import numpy as np
import pytest

from deltaprop import plots


def test_each_unit_is_a_tile_at_its_own_scale(ax):
    plots.weight_tiles([[1, -2], [40, 10], [0, 0]], shape=(1, 2), ax=ax)
    background = np.nan
    expected = [[0.5, -1, background, 1, 0.25], [background] * 5, [0, 0, background, background, background]]
    np.testing.assert_array_equal(ax.images[0].get_array().filled(background), expected)


def test_three_channels_are_rgb_centered_on_gray(ax):
    plots.weight_tiles([[2, 0, -2, 0, 1, 0]], shape=np.array([1, 2, 3]), ax=ax)
    assert ax.images[0].get_array().tolist() == [[[1, 0.5, 0], [0.5, 0.75, 0.5]]]


@pytest.mark.parametrize("shape", [None, (2, 2), (10,), 10, (2.0, 5.0), (-2, -5), (1, 5, 2)])
def test_weights_must_fill_the_tile(ax, shape):
    with pytest.raises(ValueError, match="shape="):
        plots.weight_tiles(np.ones((2, 10)), shape, ax=ax)


def test_color_limits_are_symmetric_and_ignore_non_finite_values(ax):
    assert plots.weight_matrix([[1, 3, np.inf], [-2, np.nan, 0]], ax=ax).images[0].get_clim() == (-3, 3)


def test_vector_is_rejected_as_weights(ax):
    with pytest.raises(ValueError, match=r"net.weights\[0\]"):
        plots.weight_tiles(np.ones(4), ax=ax)
