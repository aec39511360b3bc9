import numpy as np
import pytest
import safetensors.numpy

from deltaprop.files.activations import Activations

X = np.arange(60 * 5 * 3, dtype=np.float32).reshape(60, 5, 3)
Y = -X[..., :2].astype(np.float16)


def read_shuffled(data, batch_size=8):
    return np.concatenate([rows[order] for rows, order in data.shuffled(0, 0, batch_size)])


def assert_paired(data, rows, expected_inputs):
    x, y = data.split_rows(rows)
    np.testing.assert_array_equal(y, -x[:, :2])
    np.testing.assert_array_equal(np.sort(x, axis=0), expected_inputs.reshape(-1, 3))


@pytest.mark.parametrize("seed", range(12))
def test_each_row_keeps_its_target_through_masks_and_shuffles(seed):
    random = np.random.default_rng(seed)
    mask, boundaries = random.random((60, 5)) < 0.7, np.sort(random.choice(60, 4))
    create_source = [list, iter][seed % 2]
    options = {"mask": mask, "skip": 1, "buffer_bytes": int(random.integers(500, 8000))}
    inputs, targets = (create_source(np.split(array, boundaries)) for array in (X, Y))
    if seed % 3 == 0:
        data = Activations(inputs, targets=targets, **options)
    elif seed % 3 == 1:
        data = Activations(Activations(inputs, **options), targets=Activations(targets), buffer_bytes=1000)
    else:
        data = Activations(create_source(zip(inputs, targets, strict=True)), target_key=1, **options)
    assert (data.width, data.target_width, data.first_position) == (3, 2, 1)
    rows = read_shuffled(data)
    assert (np.diff(rows[:, 0]) < 0).any()
    assert_paired(data, rows, X[mask & (np.arange(5) >= 1)])


def test_rows_that_a_stopped_pass_did_not_read_keep_their_targets():
    data = Activations(iter(np.split(X, 4)), targets=iter(np.split(Y, 4)))
    first = [rows[order] for rows, order in data.shuffled(0, 0, 4, max_rows=20)]
    assert_paired(data, np.concatenate([*first, read_shuffled(data)]), X)


def test_one_array_is_paired_with_several_shards():
    for data in (
        Activations(np.split(X, [7, 30]), targets=Y.reshape(-1, 2)),
        Activations(X, targets=np.split(Y, [7, 30])),
    ):
        assert_paired(data, read_shuffled(data), X)
    assert data.origin([36]).tolist() == [("X", 7, 1)]
    data = Activations(X, skip=1, targets=np.split(Y[:, 1:], [7, 30]))
    np.testing.assert_array_equal(data.restore_shape(next(data.blocks()))[..., :3], X * (np.arange(5) > 0)[:, None])


def test_both_tensors_are_read_from_one_file(tmp_path):
    safetensors.numpy.save_file({"in": X, "out": Y, "tokens": np.ones((60, 5), int)}, tmp_path / "a.safetensors")
    data = Activations(tmp_path, target_key="out")
    assert repr(data) == "<Activations: 300 rows of 3, with targets of 2>"
    assert_paired(data, data.sample(300), X)


def test_fully_masked_first_batch_of_a_stream_keeps_its_sequences():
    def open_stream():
        return Activations(iter([{"x": X, "mask": np.full(X.shape[:2], keep)} for keep in (False, True)]), mask="mask")

    data = open_stream()
    np.testing.assert_array_equal(data.restore_shape(np.concatenate([*data.blocks()])), np.concatenate([0 * X, X]))
    paired = Activations(open_stream(), targets=iter([Y + 1, Y]))
    assert_paired(paired, read_shuffled(paired), X)


def test_iterators_stay_aligned_after_an_invalid_batch():
    inputs, targets = iter([np.ones(3), np.full_like(X, np.nan), X]), iter([Y + 1, Y + 2, Y])
    for message in "Batch 0 has shape", "Batch 0 has NaN":
        with pytest.raises(ValueError, match=message):
            Activations(inputs, targets=targets)
    data = Activations(inputs, targets=targets)
    assert_paired(data, read_shuffled(data), X)


@pytest.mark.parametrize(
    ("inputs", "targets", "message"),
    [
        ([X, X], [Y, Y[:-1]], "Batch 1 has 300 rows, but its targets, Batch 1 of y, have 295"),
        ([X, X, X], [Y, Y], "Batch 2 has no targets"),
        ([X, X], [Y, Y, Y], "Batch 2 of y has no inputs"),
        ([X, X], Y, "y has 300 rows, but is paired with 600, in the 2 shards from Batch 0 to Batch 1"),
        ([X, X], [Y, X], "Batch 1 of y has width 3, but Batch 0 of y has 2"),
        (Activations(X, skip=1), Activations(Y, mask=np.tile([1, 1, 1, 1, 0], (60, 1))), "select different rows"),
        (Activations(X, targets=Y), Y, "cannot take other targets"),
        (*[iter([X, Y])] * 2, "the same iterator"),
    ],
)
def test_sources_that_do_not_match_are_rejected_on_opening(inputs, targets, message):
    with pytest.raises(ValueError, match=message):
        Activations(inputs, targets=targets)
