import numpy as np
import pytest
from sklearn.neural_network import MLPClassifier

import deltaprop as dp
from tests.cases import make_problem
from tests.oracle import assert_close


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (dp.Adam(0.05), {"solver": "adam"}),
        (dp.SGD(0.05), {"solver": "sgd", "momentum": 0}),
        (dp.SGD(0.05, 0.9), {"solver": "sgd", "nesterovs_momentum": False}),
        (dp.SGD(0.05, 0.9, nesterov=True), {"solver": "sgd"}),
    ],
    ids=repr,
)
def test_trajectory_matches_scikit_learn(device, optimizer, options):
    net, x, y = make_problem([5, 9, 3], 40, labels=True, device=device)
    reference = MLPClassifier((9,), alpha=0.2, batch_size=10, learning_rate_init=0.05, shuffle=False, **options)
    reference.set_params(max_iter=1, warm_start=True, random_state=0).fit(x, y)
    net.weights, net.biases = [w.T for w in reference.coefs_], reference.intercepts_
    reference.set_params(max_iter=5).fit(x, y)  # From the same weights, with fresh moments.
    net.fit(x, y, optimizer=optimizer, batch_size=10, epochs=5, weight_decay=0.2 / 10, shuffle=False)
    for actual, expected in zip([*net.weights, *net.biases], reference.coefs_ + reference.intercepts_, strict=True):
        assert_close(actual, expected.T)


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (dp.SGD, "learning_rate", -0.1),
        (dp.SGD, "learning_rate", np.nan),
        (dp.SGD, "learning_rate", "0.1"),
        (dp.SGD, "momentum", 1),
        (dp.Adam, "learning_rate", np.inf),
        (dp.Adam, "beta1", 1.0),
        (dp.Adam, "beta2", -0.5),
        (dp.Adam, "epsilon", 0),
    ],
)
def test_invalid_option_raises_an_error_that_names_it(cls, name, value):
    with pytest.raises(ValueError, match=name):
        cls(**{name: value})
