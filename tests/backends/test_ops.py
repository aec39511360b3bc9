"""The conformance tests of `Ops`, run_steps on every back end."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deltaprop.backends import get_device
from deltaprop.backends.ops import NonFiniteDataError, Region, Steps, allocate_aligned_zeros
from tests.cases import ANY_SIZES, EDGE_SIZES

DENSITIES = st.sampled_from([0.05, 1])


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture(params=[("numpy", 1), ("cpu", 1), ("cpu", 2), ("cpu", 3), ("cuda", 1)], ids=str)
def run_steps(request, dtype, forced_workers):
    device, n_jobs = request.param
    if device == "cuda":
        device = request.getfixturevalue("cuda")

    def run_steps(step_function, batch_sizes, order=None, coefficients=None, **arrays):
        steps = Steps(np.cumsum([0, *batch_sizes]), order, coefficients)
        get_device(device).compile_program(step_function, dtype, max(batch_sizes)).run(arrays, steps, n_jobs)

    run_steps.is_cuda = request.param[0] == "cuda"
    return run_steps


def parametrize_examples(count, cuda_examples, **strategies):
    """Test `count` generated examples. On CUDA, where each takes up to a second, test only `cuda_examples`."""

    def decorate_test(test):
        def run_examples(run_steps, dtype):
            def run_example(**values):
                test(run_steps, dtype, **values)

            if not run_steps.is_cuda:
                settings(max_examples=count)(given(**strategies)(run_example))()
            for values in cuda_examples if run_steps.is_cuda else ():
                test(run_steps, dtype, *values)

        return run_examples

    return decorate_test


def generate_integers(shape, density=1.0, seed=0):
    """Return small integers as floats, so that their sums are exact in any order."""
    rng = np.random.default_rng(seed)
    return rng.integers(-4, 5, shape) * (rng.random(shape) < density) * 1.0


def pad_matrix(matrix, dtype):
    region = Region.create_padded(0, *matrix.shape, dtype)
    flat = allocate_aligned_zeros(region.end, dtype)
    region.view_matrix(flat)[...] = matrix
    return region, flat


def test_steps_gather_rows_in_the_given_order_and_store_nothing_else(run_steps, dtype):
    x, order, out = generate_integers((9, 19)), np.array([8, 0, 3, 3, 7, 1]), np.full((8, 19), 99, dtype)
    run_steps(lambda ops: ops.store("out", ops.gather("x", 19)), [3, 1, 2], order, x=x, out=out[1:-1])
    np.testing.assert_array_equal(out, [[99] * 19, *x[order], [99] * 19])


def test_gather_scales_before_it_rounds(run_steps, dtype):
    x, out = 1.7e9 + np.arange(6.0).reshape(2, 3), np.empty((2, 3), dtype)
    scaling = {"shift": np.full(3, 1.7e9), "scale": np.array([1, 0.5, -2])}
    run_steps(lambda ops: ops.store("out", ops.gather("x", 3, ("shift", "scale"))), [2], x=x, out=out, **scaling)
    np.testing.assert_array_equal(out, [[0, 0.5, -4], [3, 2, -10]])


@pytest.mark.parametrize("non_finite", [np.nan, -np.inf])
def test_gather_rejects_non_finite_values_in_any_column(run_steps, dtype, non_finite):
    for column in 0, 15, 18:
        x, out = np.zeros((4, 19)), np.empty((4, 19), dtype)
        x[3, column] = non_finite
        with pytest.raises(NonFiniteDataError):
            run_steps(lambda ops: ops.store("out", ops.gather("x", 19)), [2, 2], x=x, out=out)


def test_map_broadcasts_rows_columns_and_step_coefficients(run_steps, dtype):
    def issue_operations(ops):
        operands = ops.gather("x", 19), ops.gather("column", 1), ops.column_indices(19), ops.load_coefficient(1)
        ops.store("out", *ops.map(lambda xp, x, column, row, number: x * column + row * number, *operands))

    x, column, out = generate_integers((5, 19)), generate_integers((5, 1)), np.empty((5, 19), dtype)
    run_steps(issue_operations, [3, 2], coefficients=np.array([[9.0, 2], [9, -3]]), x=x, column=column, out=out)
    np.testing.assert_array_equal(out, x * column + np.outer([2, 2, 2, -3, -3], np.arange(19)))


@parametrize_examples(15, [(3, 1), (17, 17), (2, 300), (3, 1100)], rows=st.integers(1, 9), columns=EDGE_SIZES)
def test_reductions_exclude_padding(run_steps, dtype, rows, columns):
    def issue_operations(ops):
        results = ops.map(lambda xp, x: (xp.row_sum(x + 1), x - xp.row_max(x)), ops.gather("x", columns))
        for name, result in zip(("sums", "shifted"), results, strict=True):
            ops.store(name, result)

    x = generate_integers((rows, columns)) - 10
    sums, shifted = np.empty((rows, 1), dtype), np.empty((rows, columns), dtype)
    run_steps(issue_operations, [rows], x=x, sums=sums, shifted=shifted)
    np.testing.assert_array_equal(sums[:, 0], x.sum(axis=1) + columns)
    np.testing.assert_array_equal(shifted, x - x.max(axis=1, keepdims=True))


@parametrize_examples(
    20, [(1, 1, 1, False, 1), (17, 65, 129, True, 1), (3, 2100, 65, False, 1)],
    rows=ANY_SIZES, k_size=ANY_SIZES, columns=ANY_SIZES, transposed=st.booleans(), density=DENSITIES,
)  # fmt: skip
def test_matmul_is_exact(run_steps, dtype, rows, k_size, columns, transposed, density):
    x, w = generate_integers((rows + 1, k_size), density), generate_integers((k_size, columns), seed=1)
    (region, flat), out = pad_matrix(w.T if transposed else w, dtype), np.empty((rows + 1, columns), dtype)

    def issue_operations(ops):
        right = ops.bind_matrix("w", region)
        ops.store("out", *ops.matmul(ops.gather("x", k_size), right.T if transposed else right, lambda xp, p: p + 1))

    run_steps(issue_operations, [rows, 1], x=x, w=flat, out=out)
    np.testing.assert_array_equal(out, x @ w + 1)


@parametrize_examples(
    20, [(2, 1, 1, 1), (129, 33, 35, 1)], rows=ANY_SIZES, height=ANY_SIZES, width=ANY_SIZES, density=DENSITIES
)
def test_batch_sums_accumulate_over_steps_and_keep_padding_zero(run_steps, dtype, rows, height, width, density):
    a, b = generate_integers((rows + 1, height), density), generate_integers((rows + 1, width), seed=1)
    (outer, products), (row_region, sums) = (pad_matrix(np.zeros((n, width)), dtype) for n in (height, 1))

    def add_to_total(xp, new, total):
        return total + new + 1

    def issue_operations(ops):
        left, right = ops.gather("a", height), ops.gather("b", width)
        ops.matmul(
            left.T, right, add_to_total, ops.bind_matrix("products", outer), out=[ops.bind_matrix("products", outer)]
        )
        ops.column_sums(
            right, add_to_total, ops.bind_matrix("sums", row_region), out=[ops.bind_matrix("sums", row_region)]
        )

    run_steps(issue_operations, [rows, 1], a=a, b=b, products=products, sums=sums)
    np.testing.assert_array_equal(products, pad_matrix(a.T @ b + 2, dtype)[1])
    np.testing.assert_array_equal(sums, pad_matrix(b.sum(axis=0, keepdims=True) + 2, dtype)[1])


def compute_top_k_mask(x, thresholds, k):
    mask = np.zeros(x.shape, bool)
    for row, entries in zip(mask, x, strict=True):
        row[sorted(np.flatnonzero(entries > thresholds), key=lambda column: -entries[column])[:k]] = True
    return mask


TOP_K_STRATEGIES = {
    "rows": st.integers(1, 20),
    "columns": EDGE_SIZES | st.just(700),
    "k": st.sampled_from([1, 3, 40, 999]),
}


@parametrize_examples(
    20, [(17, 33, 999, 1), (9, 31, 3, None), (1, 1100, 200, None)],
    **TOP_K_STRATEGIES, scale=st.sampled_from([None, 1e-30, 1, 1e30]),
)  # fmt: skip
def test_top_k_is_stored_in_column_order_and_ties_go_to_the_lowest_column(run_steps, dtype, rows, columns, k, scale):
    rng = np.random.default_rng(0)
    x = (rng.normal(0, scale, (rows + 1, columns)) if scale else generate_integers((rows + 1, columns))).astype(dtype)
    thresholds = rng.choice([-np.inf, 0, np.inf], columns)
    (row_region, flat), (values, indices) = (
        pad_matrix(thresholds[None], dtype),
        np.full((2, rows + 1, min(k, columns)), 99, dtype),
    )

    def issue_operations(ops):
        codes = ops.top_k(ops.gather("x", columns), ops.bind_matrix("thresholds", row_region), k)
        ops.store("values", codes)
        ops.store("indices", *ops.map(lambda xp, _, column: column, codes, ops.column_indices(columns)))

    run_steps(issue_operations, [rows, 1], x=x, thresholds=flat, values=values, indices=indices)
    for row, mask in enumerate(compute_top_k_mask(x, thresholds, k)):
        unchanged = [99] * (values.shape[1] - mask.sum())
        np.testing.assert_array_equal(
            [values[row], indices[row]], [[*x[row, mask], *unchanged], [*np.flatnonzero(mask), *unchanged]]
        )


@parametrize_examples(
    15,
    [(5, 9, 999, 2, True), (2, 3, 999, 4, False)],
    **TOP_K_STRATEGIES,
    mean_k=st.integers(1, 4),
    has_ties=st.booleans(),
)
def test_batch_top_k_threshold_is_the_largest_excluded_entry(run_steps, dtype, rows, columns, k, mean_k, has_ties):
    x = (
        generate_integers((rows, columns))
        if has_ties
        else np.random.default_rng(0).normal(size=(rows, columns)).astype(dtype)
    )
    (row_region, flat), (scalar_region, threshold) = (
        pad_matrix(np.full((1, columns), -1), dtype),
        pad_matrix(np.zeros((1, 1)), dtype),
    )

    def issue_operations(ops):
        codes = ops.top_k(ops.gather("x", columns), ops.bind_matrix("thresholds", row_region), k)
        ops.map(
            lambda xp, number: number,
            ops.batch_top_k_threshold(codes, mean_k),
            out=[ops.bind_matrix("threshold", scalar_region)],
        )

    run_steps(issue_operations, [rows], x=x, thresholds=flat, threshold=threshold)
    assert threshold[0] == [*sorted(x[compute_top_k_mask(x, -1, k)], reverse=True)[mean_k * rows :], -np.inf][0]


@parametrize_examples(15, [(18, 31, 999, 17), (1, 3, 999, 1100)], **TOP_K_STRATEGIES, width=EDGE_SIZES | st.just(300))
def test_matmul_column_sums_and_map_of_a_sparse_batch_are_exact(run_steps, dtype, rows, columns, k, width):
    x, e, w = (
        generate_integers(shape, seed=len(shape))
        for shape in [(rows + 1, columns), (rows + 1, width), (columns, width)]
    )
    (row_region, thresholds), (w_region, flat) = pad_matrix(np.zeros((1, columns)), dtype), pad_matrix(w, dtype)
    sums, outer = thresholds.copy(), pad_matrix(0 * w, dtype)[1]
    decoded, totals = np.empty((rows + 1, width), dtype), np.empty((rows + 1, 1), dtype)

    def add_to_total(xp, new, total):
        return total + new

    def issue_operations(ops):
        codes, right = (
            ops.top_k(ops.gather("x", columns), ops.bind_matrix("thresholds", row_region), k),
            ops.bind_matrix("w", w_region),
        )
        errors, accumulators = (
            ops.gather("e", width),
            (ops.bind_matrix("sums", row_region), ops.bind_matrix("outer", w_region)),
        )
        ops.store("decoded", *ops.matmul(codes, right, lambda xp, p: p - xp.row_max(p)))
        sampled, total = ops.matmul(errors, right.T, lambda xp, p, v: (p + v, xp.row_sum(v + 1)), codes)
        ops.store("totals", total)
        ops.column_sums(sampled, add_to_total, accumulators[0], out=accumulators[:1])
        ops.matmul(sampled.T, errors, add_to_total, accumulators[1], out=accumulators[1:])

    run_steps(
        issue_operations,
        [rows, 1],
        x=x,
        e=e,
        w=flat,
        thresholds=thresholds,
        sums=sums,
        outer=outer,
        decoded=decoded,
        totals=totals,
    )
    mask = compute_top_k_mask(x, 0, k)
    expected_decoded, sampled = (x * mask) @ w, (e @ w.T + x) * mask
    np.testing.assert_array_equal(decoded, expected_decoded - expected_decoded.max(axis=1, keepdims=True))
    np.testing.assert_array_equal(totals[:, 0], ((x + 1) * mask).sum(axis=1))
    np.testing.assert_array_equal(sums, pad_matrix(sampled.sum(axis=0, keepdims=True), dtype)[1])
    np.testing.assert_array_equal(outer, pad_matrix(sampled.T @ e, dtype)[1])


@parametrize_examples(
    15, [(3, 1, 1), (17, 19, 40), (2, 1100, 3)], rows=st.integers(1, 20), left=EDGE_SIZES, right=EDGE_SIZES
)
def test_concatenation_copies_column_ranges_and_keeps_padding_zero(run_steps, dtype, rows, left, right):
    a, b = generate_integers((rows + 1, left + 2)), generate_integers((rows + 1, right), seed=1)
    expected = np.hstack([a[:, 1:-1], b, a[:, :1]])
    region, sums = pad_matrix(np.zeros((1, expected.shape[1])), dtype)

    def issue_operations(ops):
        first, second, total = ops.gather("a", left + 2), ops.gather("b", right), ops.bind_matrix("sums", region)
        joined = ops.concatenate_columns((first, 1, left + 1), (second, 0, right), (first, 0, 1))
        ops.store("out", joined)
        ops.column_sums(joined, lambda xp, new, total: total + new, total, out=[total])

    run_steps(issue_operations, [rows, 1], a=a, b=b, sums=sums, out=(out := np.empty(expected.shape, dtype)))
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(sums, pad_matrix(expected.sum(axis=0, keepdims=True), dtype)[1])


@parametrize_examples(
    20, [(1, 1, 1), (35, 9, 40)], rows=st.integers(1, 300), levels=st.sampled_from([1, 3, 500]), columns=EDGE_SIZES
)
def test_row_operations_scatter_add_and_skip_indices_out_of_range(run_steps, dtype, rows, levels, columns):
    table, values = generate_integers((levels, columns)), generate_integers((rows + 2, columns), seed=1)
    indices = np.random.default_rng(0).choice([-2, 3e9, *range(levels + 1)], (rows + 2, 1))
    (region, flat), out = pad_matrix(table, dtype), np.empty((rows + 2, columns), dtype)

    def issue_operations(ops):
        matrix, index = ops.bind_matrix("table", region), ops.gather("indices", 1)
        ops.store("out", ops.take_rows(matrix, index))
        index, sums = ops.sum_duplicate_rows(index, ops.gather("values", columns))
        ops.put_rows(matrix, index, *ops.map(lambda xp, old, new: old + new, ops.take_rows(matrix, index), sums))

    run_steps(issue_operations, [rows, 2], indices=indices, values=values, table=flat, out=out)
    for batch in slice(rows), slice(rows, None):
        one_hot = indices[batch] == np.arange(levels)
        np.testing.assert_array_equal(out[batch], one_hot @ table)
        table = table + one_hot.T @ values[batch]
    np.testing.assert_array_equal(flat, pad_matrix(table, dtype)[1])
