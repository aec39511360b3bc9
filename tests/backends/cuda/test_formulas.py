import numpy as np
import pytest
from scipy.special import erf

from deltaprop.backends import get_device
from deltaprop.backends.ops import Region, Steps, allocate_aligned_zeros
from deltaprop.formulas.math import PRIMITIVES, REDUCTIONS
from tests.cases import apply_all_primitives


def run_formula(device, formula, x, dtype):
    results = {}

    def record_step(ops):
        for index, result in enumerate(ops.map(formula, ops.gather("x", x.shape[1]))):
            results[str(index)] = np.empty((len(x), result.shape[1]), dtype)
            ops.store(str(index), result)

    program = get_device(device).compile_program(record_step, np.dtype(dtype), len(x))
    program.run({"x": x, **results}, Steps(np.array([0, len(x)])), None)
    return list(results.values())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_primitives_match_numpy_including_nan_and_infinity(cuda, dtype):
    class Reference:
        def __getattr__(self, name):
            reductions = dict(zip(REDUCTIONS, (np.sum, np.max), strict=True))
            if name in reductions:
                return lambda x: reductions[name](x, axis=1, keepdims=True)
            return erf if name == "erf" else getattr(np, name)

    def formula(xp, x):
        return apply_all_primitives(xp, xp.where(x == 7, np.nan, xp.where(xp.abs(x) == 8, x * np.inf, x)))

    x = np.array([[0, 1e-5, 0.3, 1, 2.5], [-0.3, -1, -20, 0.5, 0], [7, 1, 2, 3, 4], [8, -8, 1, 0, 2]], dtype)
    with np.errstate(all="ignore"):
        expected = formula(Reference(), x.astype(np.float64))
    assert len(expected) > len(PRIMITIVES)
    for index, actual in enumerate(run_formula(cuda, formula, x, dtype)):
        np.testing.assert_allclose(actual, expected[index], 8 * np.finfo(dtype).eps, err_msg=f"result {index}")


def test_softmax_of_a_row_wider_than_a_tile(cuda):
    def softmax(xp, z):
        return xp.exp(z - xp.row_max(z)) / xp.row_sum(xp.exp(z - xp.row_max(z)))

    x = np.random.default_rng(0).normal(0, 3, (2, 1300))
    (actual,) = run_formula(cuda, softmax, x, "float64")
    np.testing.assert_allclose(actual, np.exp(x) / np.exp(x).sum(axis=1, keepdims=True), 1e-12)


def run_matmul(device, x, w, formula=lambda xp, z: z):
    region, outputs = Region.create_padded(0, *w.shape, x.dtype), np.empty((len(x), w.shape[1]), x.dtype)
    flat = allocate_aligned_zeros(region.end, x.dtype)
    region.view_matrix(flat)[...] = w

    def record_step(ops):
        ops.store("outputs", *ops.matmul(ops.gather("x", len(w)), ops.bind_matrix("w", region), formula))

    program = get_device(device).compile_program(record_step, x.dtype, len(x))
    program.run({"x": x, "w": flat, "outputs": outputs}, Steps(np.array([0, len(x)])), 1)
    return outputs


@pytest.mark.parametrize(
    ("precision", "dtype", "min_error", "max_error"),
    [
        ("", "float32", 0, 1e-6),
        (":tf32", "float32", 0, 2e-3),
        (":bfloat16", "float32", 1e-3, 5e-3),
        (":bfloat16", "float64", 0, 1e-14),
    ],
)
def test_matmul_error_matches_its_precision_and_float64_is_not_rounded(cuda, precision, dtype, min_error, max_error):
    x, w = np.random.default_rng(0).normal(size=(2, 40, 40)).astype(dtype)
    expected = x.astype(np.float64) @ w
    assert (
        min_error
        <= np.linalg.norm(run_matmul(cuda + precision, x, w) - expected) / np.linalg.norm(expected)
        < max_error
    )


def test_largest_tiles_and_a_row_reduction_after_a_wide_matmul_are_exact(cuda, monkeypatch):
    monkeypatch.setattr("deltaprop.backends.cuda.kernels.lowering._MIN_MATMUL_GRID_SIZE", 1)
    monkeypatch.setattr("deltaprop.backends.cuda.kernels.lowering._MAX_ROW_LOCAL_WEIGHTS", 0)
    x, w = (np.random.default_rng(0).integers(-4, 5, shape).astype(np.float32) for shape in [(130, 40), (40, 131)])
    actual = run_matmul(f"{cuda}:bfloat16", x, w, lambda xp, z: z - xp.row_max(z))
    np.testing.assert_array_equal(actual, x @ w - (x @ w).max(axis=1, keepdims=True))
