import numpy as np
import pytest

import deltaprop as dp
from deltaprop.analysis.finite_differences import finite_differences
from tests.cases import get_state_bytes, make_problem
from tests.oracle import assert_close, compute_reference_backprop


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("method", "tolerance"), [("forward", 1e-6), ("central", 1e-9)])
def test_differences_agree_with_autograd_and_leave_the_network_unchanged(device, dtype, method, tolerance):
    net, x, y = make_problem([3, 4, 2], 5, "tanh", labels=True, dtype=dtype, device=device)
    before, expected = get_state_bytes(net), compute_reference_backprop(net, x, y, 0.1)
    for name, arrays in finite_differences(net, x, y, 0.1, method=method)._asdict().items():
        for actual, array in zip(arrays, expected[name], strict=True):
            assert_close(actual, array, tolerance)
    assert get_state_bytes(net) == before


@pytest.mark.parametrize(("method", "expected"), [("forward", 15 + 9 * 0.5 / 2), ("central", 15)])
def test_on_a_parabola_only_forward_differences_depend_on_epsilon(method, expected):
    net = dp.Network([1, 1], output="identity")
    net.weights[0] = [[2]]  # J = (3w - 1)² / 2
    assert finite_differences(net, [[3]], [1], method=method, epsilon=0.5).grad_weights[0].item() == expected


@pytest.mark.parametrize(("name", "value"), [("method", "backward"), ("epsilon", 0), ("epsilon", np.nan)])
def test_invalid_argument_raises_an_error_that_names_it(name, value):
    with pytest.raises(ValueError, match=name):
        finite_differences(*make_problem([3, 2], 4), **{name: value})
