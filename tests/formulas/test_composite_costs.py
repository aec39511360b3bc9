import pickle

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from autograd.scipy.special import logsumexp
from autograd.scipy.stats import norm

import deltaprop as dp
from deltaprop.layers.loss import MISSING_TARGET
from deltaprop.workflows.arrays.inference import score_network
from tests.cases import get_state_bytes
from tests.oracle import assert_close, compute_reference_forward, copy_parameters

WEIGHTS = np.array([0.5, 0.0, 3.0])


class Quartic(dp.Cost):
    def value(self, xp, a, y):
        return (a - y) ** 4

    def slope(self, xp, a, y):
        return 4 * (a - y) ** 3


def compute_gaussian_terms(a, y):
    return -norm.logpdf(y, a[:, :3], anp.exp(a[:, 3:] / 2))


# The output, the cost, and each target's term as a function of a and y.
CASES = {
    "weighted": ("identity", dp.WeightedCost("quadratic", WEIGHTS), lambda a, y: WEIGHTS * (a - y) ** 2 / 2),
    "class weights": (
        "softmax",
        dp.WeightedCost(dp.CrossEntropy(0.3), WEIGHTS),
        lambda a, y: -WEIGHTS * (0.7 * y + 0.1) * anp.log(a),
    ),
    "weighted after softmax": ("softmax", dp.WeightedCost(Quartic(), WEIGHTS), lambda a, y: WEIGHTS * (a - y) ** 4),
    "masked": ("identity", dp.MaskedCost(), lambda a, y: (a - y) ** 2 / 2),
    "masked multilabel": (
        "sigmoid",
        dp.MaskedCost("cross_entropy"),
        lambda a, y: -y * anp.log(a) - (1 - y) * anp.log(1 - a),
    ),
    "masked counts": ("exp", dp.MaskedCost("poisson"), lambda a, y: y * anp.log(y / a) - y + a),
    "gaussian": ("identity", dp.GaussianNLL(), compute_gaussian_terms),
    "masked weighted gaussian": (
        "identity",
        dp.WeightedCost(dp.MaskedCost(dp.GaussianNLL()), WEIGHTS),
        lambda a, y: WEIGHTS * compute_gaussian_terms(a, y),
    ),
}


def create_problem(name, **options):
    (output, cost, _), random = CASES[name], np.random.default_rng(0)
    sizes = [4, 5, 6 if "gaussian" in name else 3]
    x, y = random.normal(size=(21, 4)), random.dirichlet(np.ones(3), 21)
    if "masked" in name:
        y[random.random(y.shape) < 0.3] = y[:8] = np.nan  # The first batch of 8 has no observed target.
    return dp.Network(sizes, "tanh", output, cost, seed=0, **{"dtype": "float64"} | options), x, y


def sum_reference_costs(a, y, name):
    return anp.sum(CASES[name][2](a, np.nan_to_num(y, nan=0.5)) * ~np.isnan(y), axis=1)


def assert_sgd_matches_autograd(name, device):
    net, x, y = create_problem(name, device=device)
    parameters, sample_weight = copy_parameters(net), np.linspace(0.5, 1.5, len(x))

    def compute_objective(parameters, rows):
        a = compute_reference_forward(net, *parameters, x[rows])[1][-1]
        return anp.mean(sum_reference_costs(a, y[rows], name) * sample_weight[rows])

    assert_close(net.cost(x, y, sample_weight=sample_weight), compute_objective(parameters, slice(None)))
    for start in 0, 8, 16:
        gradients = autograd.grad(compute_objective)(parameters, slice(start, start + 8))
        for array, gradient in zip(parameters[0] + parameters[1], gradients[0] + gradients[1], strict=True):
            array[...] -= 0.1 * gradient
    net.fit(x, y, optimizer=dp.SGD(0.1), batch_size=8, epochs=1, shuffle=False, sample_weight=sample_weight)
    for actual, expected in zip([*net.weights, *net.biases], parameters[0] + parameters[1], strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("name", CASES)
def test_training_matches_autograd(device, name):
    assert_sgd_matches_autograd(name, device)


@pytest.mark.parametrize("name", ["class weights", "masked multilabel", "masked weighted gaussian"])
def test_training_on_cuda_matches_autograd(cuda, name):
    assert_sgd_matches_autograd(name, cuda)


@pytest.mark.parametrize("name", CASES)
def test_analyses_match_autograd(name):
    net, x, y = create_problem(name, device="numpy")
    step = net.backprop(x, y)
    assert_close(step.grad_output, autograd.grad(lambda a: sum_reference_costs(a, y, name).sum())(step.a[-1]))
    assert dp.check_gradients(net, x, y).passed
    assert dp.diagnose(net, x, y).healthy
    paths = dp.explain(net, x[-1], y[-1], bias=(0, 1), top=None).paths
    assert sum(path.value for path in paths) == pytest.approx(step.delta[0][-1, 1])
    assert "BP4" in str(net.backprop(x[-1:], y[-1:]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["weighted after softmax", "masked", "masked weighted gaussian"])
def test_resumed_fit_equals_uninterrupted_fit(tmp_path, name, dtype):
    (net, x, y), (uninterrupted, *_) = (create_problem(name, dtype=dtype) for _ in range(2))
    uninterrupted.fit(x, y, batch_size=8, epochs=4)
    net.fit(x, y, batch_size=8, epochs=2)
    net.save(tmp_path / "net.safetensors")
    for restored in dp.load(tmp_path / "net.safetensors", formulas=[Quartic()]), pickle.loads(pickle.dumps(net)):
        restored.fit(x, y, batch_size=8, epochs=2)
        assert get_state_bytes(restored) == get_state_bytes(uninterrupted)


def test_gaussian_cost_and_class_weights_match_pytorch():
    torch = pytest.importorskip("torch")
    net, x, y = create_problem("gaussian")
    means, variances = map(torch.tensor, dp.GaussianNLL.split_outputs(net.predict(x)))
    expected = torch.nn.functional.gaussian_nll_loss(means, torch.tensor(y), variances, full=True, reduction="none")
    assert_close(net.costs(x, y), expected.sum(axis=1).numpy())
    net, labels = create_problem("class weights")[0], y.argmax(axis=1)
    arguments = map(torch.tensor, (net.backprop(x, labels).z[-1], labels, WEIGHTS))
    expected = torch.nn.functional.cross_entropy(*arguments, label_smoothing=0.3, reduction="none")
    assert_close(net.costs(x, labels), expected.numpy())


def test_class_weights_stay_finite_for_a_confident_misclassification(device):
    net = dp.Network([1, 2], cost=dp.WeightedCost("cross_entropy", [1, 3]), device=device)
    net.weights[0] = [[1000], [-1000]]
    step = net.backprop([[1]], [1])
    assert (step.cost, step.delta[0].tolist()) == (3 * (logsumexp([1000, -1000]) + 1000), [[3, -3]])


def test_lbfgs_recovers_a_mean_and_a_variance_that_depend_on_the_input():
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (5000, 1))
    y = random.normal(2 * x + 1, np.exp((3 * x - 4) / 2))[:, 0]
    y[::4] = np.nan
    net = dp.Network([1, 2], output="identity", cost=dp.MaskedCost(dp.GaussianNLL()), dtype="float64", seed=0)
    net.fit(x, y, optimizer=dp.LBFGS(), epochs=100)
    np.testing.assert_allclose([*net.weights[0][:, 0], *net.biases[0]], [2, 3, 1, -4], atol=0.1)


def test_masked_arrays_and_nan_are_equivalent_and_the_targets_are_unchanged():
    net, x, y = create_problem("masked", dtype="float32")
    y = (10 * y).round()
    original, masked = y.copy(), np.ma.array(np.nan_to_num(y, nan=99).astype(int), mask=np.isnan(y))
    assert {net.cost(x, targets) for targets in (masked, list(masked), y.astype(np.float16))} == {net.cost(x, y)}
    assert dp.check_gradients(net, x, masked).passed
    np.testing.assert_array_equal(y, original)


def test_scorer_receives_nan_and_batches_may_have_missing_targets():
    (net, x, y), received = create_problem("masked"), []
    net.fit([(x, y)], epochs=1, validation=(x, y), scorer=lambda y, outputs: received.append(y) or 0.0)
    np.testing.assert_array_equal(received, [y])


def test_missing_target_is_not_a_saturated_wrong_output():
    net = dp.Network([1, 2], output="sigmoid", cost=dp.MaskedCost(), init="zeros")
    net.biases[0] = [0, 50]
    assert [dp.layer_statistics(net, [[0]], [[1, y]]).saturated for y in (np.nan, 0)] == [[0], [1]]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("weighted", np.nan, "y has NaN in row 12"),
        ("gaussian", np.nan, "y has NaN in row 12"),
        ("masked", np.inf, "y has inf.* in row 12"),
        ("masked", MISSING_TARGET, "row 12, a value that MaskedCost reserves"),
        ("masked multilabel", 2, "y has 2.0 in row 12"),
        ("masked counts", -1, "y has -1.0 in row 12"),
    ],
)
def test_invalid_target_is_rejected_and_the_network_is_unchanged(name, value, message):
    net, x, y = create_problem(name)
    before, y[12, 1] = get_state_bytes(net), value
    with pytest.raises(ValueError, match=message):
        net.fit(x, y)
    assert get_state_bytes(net) == before


class Centered(Quartic):
    def slope(self, xp, a, y):
        return a - xp.row_sum(a)


@pytest.mark.parametrize(
    ("output", "create_cost", "message"),
    [
        ("identity", lambda: dp.WeightedCost("quadratic", [1, 2]), "2 entries, but the network has 3 targets"),
        ("identity", lambda: dp.WeightedCost("quadratic", [1, -2, 1]), r"output_weights\[1\] must be .* >= 0"),
        ("identity", lambda: dp.WeightedCost("quadratic", [1, np.nan, 1]), r"output_weights\[1\] must be"),
        ("identity", lambda: dp.WeightedCost("quadratic", [0, 0, 0]), "at least one positive"),
        ("identity", lambda: dp.WeightedCost("quadratic", 2), "one number for each target"),
        ("identity", lambda: dp.WeightedCost("quadratic", [1, 1, 1e60]), "overflows float32"),
        ("identity", lambda: dp.MaskedCost("squared"), "cost must be one of"),
        ("identity", lambda: dp.MaskedCost(Centered()), "Centered.slope reduces over the row"),
        ("softmax", lambda: dp.MaskedCost("cross_entropy"), "masked.*softmax"),
        ("identity", dp.GaussianNLL, "For 3 targets, use 6 outputs"),
        ("softplus", dp.GaussianNLL, "gaussian_nll.*softplus"),
    ],
)
def test_invalid_cost_is_rejected_when_the_network_is_created(output, create_cost, message):
    with pytest.raises(ValueError, match=message):
        dp.Network([2, 3], output=output, cost=create_cost())


def test_reported_scores_use_the_means_and_not_the_log_variances():
    net = dp.Network([1, 2], output="identity", cost=dp.GaussianNLL(), init="zeros", device="numpy")
    net.biases[0] = [1, 9]
    assert score_network(net, np.zeros((2, 1)), np.array([[-1.0], [3.0]]))["RMSE"].tolist() == [2]
