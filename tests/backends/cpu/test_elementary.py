import numpy as np
import pytest
from scipy import special

from deltaprop.backends import get_device
from deltaprop.backends.ops import Region, Steps, allocate_aligned_zeros
from deltaprop.formulas.math import PRIMITIVES, REDUCTIONS

pytestmark = pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)

ARITY = {"maximum": 2, "minimum": 2, "where": 3}


def evaluate_on_cpu(name, dtype, *arguments):
    """Pass the arguments as bound matrices, because a gather rejects NaN and infinity."""
    region = Region.create_padded(0, 1, len(arguments[0]), dtype)
    arrays = {str(index): allocate_aligned_zeros(region.end, dtype) for index in range(len(arguments) + 1)}
    for array, argument in zip(arrays.values(), arguments, strict=False):
        region.view_matrix(array)[0] = argument

    def run_step(ops):
        *operands, result = (ops.bind_matrix(array, region) for array in arrays)
        ops.map(lambda xp, *values: getattr(xp, name)(*values), *operands, out=[result])

    get_device("cpu").compile_program(run_step, dtype, 1).run(arrays, Steps(np.arange(2)), 1)
    return region.view_matrix(arrays[str(len(arguments))])[0]


def evaluate_reference(name, *arguments):
    if name == "erf":
        return special.erf(arguments[0].astype(np.float64))
    with np.errstate(all="ignore"):
        return getattr(np, name)(*(argument.astype(np.longdouble) for argument in arguments))


def sample_points(dtype, minimum, maximum):
    """Return linearly and logarithmically spaced points, with more in [-7, 7], where curvature is highest."""
    magnitudes = np.geomspace(1e-30, max(maximum, -minimum), 20_000)
    x = np.concatenate([np.linspace(minimum, maximum, 20_000), magnitudes, -magnitudes, np.linspace(-7, 7, 40_000)])
    return x[(minimum <= x) & (x <= maximum)].astype(dtype)


@pytest.mark.parametrize(
    ("name", "max_ulps"), [("exp", 2), ("expm1", 3), ("log", 3), ("log1p", 3), ("tanh", 4), ("erf", 8), ("sqrt", 0.5)]
)
def test_primitive_error_is_within_its_ulp_bound(dtype, name, max_ulps):
    info = np.finfo(dtype)
    minimum, maximum = {
        "exp": (np.log(float(info.tiny)) + 1, np.log(float(info.max)) - 1e-4),
        "expm1": (-1000, np.log(float(info.max)) - 1e-4),
        "log": (float(info.tiny), float(info.max) / 2),
        "sqrt": (0, float(info.max) / 2),
        "log1p": (float(info.epsneg) - 1, float(info.max) / 8),
    }.get(name, (-30, 30))
    x = sample_points(dtype, minimum, maximum)
    expected = evaluate_reference(name, x)
    assert (abs(evaluate_on_cpu(name, dtype, x) - expected) / np.spacing(abs(expected).astype(dtype))).max() <= max_ulps


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sine_and_cosine_are_within_two_epsilons_up_to_ten_thousand(dtype, name):
    x = sample_points(dtype, -1e4, 1e4)
    assert abs(evaluate_on_cpu(name, dtype, x) - evaluate_reference(name, x)).max() <= 2 * np.finfo(dtype).eps


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sine_and_cosine_of_huge_numbers_stay_bounded(dtype, name):
    assert abs(evaluate_on_cpu(name, dtype, sample_points(dtype, -1e38, 1e38))).max() <= 1 + 2 * np.finfo(dtype).eps


@pytest.mark.parametrize("name", [name for name in PRIMITIVES if name not in REDUCTIONS])
def test_special_values_match_numpy(dtype, name):
    values = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, -2, 1000, -1000], dtype)
    arguments = [grid.ravel() for grid in np.meshgrid(*[values] * ARITY.get(name, 1))]
    with np.errstate(all="ignore"):
        expected = evaluate_reference(name, *arguments).astype(dtype)
    np.testing.assert_allclose(evaluate_on_cpu(name, dtype, *arguments), expected, rtol=6 * np.finfo(dtype).eps)
