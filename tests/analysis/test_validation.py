from functools import partial

import pytest

import deltaprop as dp


@pytest.mark.parametrize(
    "analyse", [dp.check_gradients, dp.finite_differences, dp.layer_statistics, partial(dp.explain, weight=(0, 0, 0))]
)
def test_estimator_raises_an_error_that_names_its_network(analyse):
    with pytest.raises(ValueError, match="such as an MLP's network_, not a MLPClassifier"):
        analyse(dp.MLPClassifier(), [[1]], [0])
