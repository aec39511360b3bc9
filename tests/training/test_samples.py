import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import deltaprop as dp
from tests.cases import get_state_bytes, make_problem

DTYPES = [
    "?",
    "u1",
    "i1",
    *(order + code for order in "<>" for code in ("u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8")),
]


def copy_unaligned(x):
    copy = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def copy_to_record_field(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


LAYOUTS = {
    "column-major": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "every other row": lambda x: x.repeat(2, axis=0)[::2],
    "every third column": lambda x: x.repeat(3, axis=1)[:, ::3],
    "unaligned": copy_unaligned,
    "field of records": copy_to_record_field,
    "long double": lambda x: x.astype(np.longdouble),
    "objects": lambda x: x.astype(object),
    "lists": np.ndarray.tolist,
}


def predict_with_identity(x, **options):
    net = dp.Network([x.shape[1]] * 2, output="identity", **options)
    net.weights[0] = np.eye(x.shape[1])
    return net.predict(x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("input_dtype", [np.dtype(code) for code in DTYPES], ids=lambda dtype: dtype.str)
def test_every_dtype_and_byte_order_is_read_as_numpy_converts_it(device, dtype, input_dtype):
    random = np.random.default_rng(0)
    if input_dtype.kind in "iu":
        info = np.iinfo(input_dtype)
        x = random.integers(info.min, info.max, (6, 19), input_dtype.newbyteorder("="), endpoint=True).astype(
            input_dtype
        )
        x[0, :2] = info.min, info.max
    else:
        x = (random.normal(size=(6, 19)) * random.choice([0, 1e-6, 1, 1e4], (6, 19))).astype(input_dtype)
    np.testing.assert_array_equal(predict_with_identity(x, dtype=dtype, device=device), x.astype(dtype))


def test_every_finite_float16_is_read_exactly():
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = x[np.isfinite(x)].reshape(-1, 31)
    np.testing.assert_array_equal(predict_with_identity(x), x)


@pytest.mark.parametrize("input_dtype", ["u1", ">i2", "f4", "f8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_of_inputs_and_targets_does_not_change_the_result(input_dtype, layout):
    net, x, y = make_problem([19, 5, 3], 11, "relu", "identity", dtype="float32")
    clone, x, y = net.copy(), abs(9 * x).astype(input_dtype), abs(y).astype(input_dtype)
    net.fit(x, y, batch_size=4, epochs=2)
    clone.fit(LAYOUTS[layout](x), LAYOUTS[layout](y), batch_size=4, epochs=2)
    assert get_state_bytes(clone) == get_state_bytes(net)


@pytest.mark.parametrize("values", [2.0, np.arange(19.0), np.arange(4.0)[:, None]])
def test_broadcast_array_is_read_completely(device, values):
    x = np.broadcast_to(values, (4, 19))
    np.testing.assert_array_equal(predict_with_identity(x, device=device), x)


def test_input_is_scaled_in_float64_before_it_is_rounded(device):
    x = np.array([[1_700_000_001, 1e300], [1_700_000_003, -2e300]])
    actual = predict_with_identity(x, input_shift=[1_700_000_000, 0], input_scale=[2, 1e300], device=device)
    np.testing.assert_array_equal(actual, [[0.5, 1], [1.5, -2]])


@pytest.mark.parametrize("input_dtype", ["u1", "i8", ">i4", "f4"])
def test_class_indices_are_one_hot_rows(device, input_dtype):
    net, x, y = make_problem([4, 200], 9, labels=True, device=device)
    assert net.cost(x, y.astype(input_dtype)) == pytest.approx(-np.log(net.predict(x)[range(9), y]).mean(), rel=1e-12)


@pytest.mark.parametrize("batch_size", [100, None])
@pytest.mark.parametrize("input_dtype", ["u1", "f2", "f4", "f8"])
def test_fit_keeps_no_copy_of_a_strided_memory_map(tmp_path, input_dtype, batch_size):
    np.save(tmp_path / "x.npy", np.ones((8000, 801), input_dtype))
    x, y, net = np.load(tmp_path / "x.npy", mmap_mode="r")[:, 1:], np.arange(8000) % 2, dp.Network([800, 2], n_jobs=1)
    net.fit(x, y, batch_size=batch_size, epochs=1)  # Compiles, and allocates the workspace.
    tracemalloc.start()
    try:
        net.fit(x, y, batch_size=batch_size, epochs=1)
        assert tracemalloc.get_traced_memory()[1] < x.size / 4
    finally:
        tracemalloc.stop()


X, Y = np.ones((300, 4)), np.arange(300) % 3


def replace_values(array, value, dtype=float):
    """Return a copy with `value` in the last column of rows 170 and 250."""
    array = array.astype(dtype)
    array.reshape(len(array), -1)[[170, 250], -1] = value
    return array


INVALID_DATA = [
    (replace_values(X, np.nan), Y, "x has NaN in row 170, column 3"),
    (replace_values(X, -np.inf, "f2"), Y, "x has infinity in row 170"),
    (replace_values(X, 1e39), Y, "x has 1e.39 in row 170.*float32"),
    (replace_values(X, None, object), Y, "x has NaN in row 170"),
    (np.ma.masked_equal(replace_values(X, 7), 7), Y, "x has a masked value in row 170"),
    (X, replace_values(np.eye(3)[Y], np.nan), "y has NaN in row 170"),
    (X, replace_values(np.eye(3)[Y], np.inf), "y has inf.* in row 170"),
    (X, replace_values(np.eye(3)[Y], 1.5), "y has 1.5 in row 170.*0 to 1"),
    (X, replace_values(Y, 3, int), "y has 3 in row 170.*0 to 2"),
    (X, replace_values(Y, -1, int), "y has -1 in row 170"),
    (X, replace_values(Y, 0.5), "y has 0.5 in row 170"),
    (X, replace_values(Y, np.nan), "y has NaN in row 170"),
    (X[:0], Y[:0], "x has no rows"),
    (X[:, :3], Y, r"x has shape \(300, 3\).*\(rows, 4\)"),
    (X[0], Y[:1], r"x has shape \(4,\).*reshape"),
    (X[:, :, None], Y, r"x has shape \(300, 4, 1\)"),
    (1.0, Y, r"x has shape \(\)"),
    (X, Y[1:], r"y has shape \(299,\)"),
    (X, Y[:, None], r"y has shape \(300, 1\)"),
    (X, None, "y "),
    (X * 1j, Y, "x must be an array of real numbers"),
    (X, Y.astype(str), "y must be an array of real numbers"),
    ([[1, 2, 3, 4], [1]], [0, 1], "x must be an array of real numbers"),
    (sparse.csr_array(X[:, 1:]), Y, "x has shape"),
]


@pytest.mark.parametrize(("x", "y", "message"), INVALID_DATA, ids=[message for *_, message in INVALID_DATA])
def test_invalid_data_raises_and_leaves_the_network_unchanged(device, x, y, message):
    net = dp.Network([4, 5, 3], seed=0, device=device)
    net.fit(X, Y, optimizer=dp.SGD(0.1, momentum=0.5), epochs=1)
    before = get_state_bytes(net)
    for call in net.fit, net.cost, net.backprop, net.evaluate:
        with pytest.raises(ValueError, match=f"^{message}"):
            call(x, y)
    with pytest.raises(ValueError, match=f"^validation {message}"):
        net.fit(X, Y, validation=(x, y))
    if message.startswith("x"):
        with pytest.raises(ValueError, match=f"^{message}"):
            net.predict(x)
    assert get_state_bytes(net) == before


def test_nan_in_the_last_shard_of_the_last_batch_leaves_the_network_unchanged(forced_workers):
    net, x = dp.Network([1, 2], seed=0, n_jobs=2), np.zeros((100_000, 1))
    before, x[-1] = get_state_bytes(net), np.nan
    with pytest.raises(ValueError, match="row 99999"):
        net.fit(x, np.zeros(len(x), int), batch_size=1000, shuffle=False)
    assert get_state_bytes(net) == before
