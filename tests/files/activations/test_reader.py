import itertools
import json
import os
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from deltaprop.files.activations import Activations


def make_indexed_rows(*shape, start=0, dtype=np.float32):
    """Return an array in which every value is the index of its row."""
    return np.broadcast_to((start + np.arange(np.prod(shape[:-1]))).reshape(*shape[:-1], 1), shape).astype(dtype)


def read_sequentially(data):
    return np.concatenate(list(data.blocks()))


def read_shuffled(data, *arguments):
    return [rows[order] for rows, order in data.shuffled(*arguments)]


def save_shards(directory, arrays, name="acts-{}.npy"):
    paths = [directory / name.format(i) for i in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        (safetensors.numpy.save_file(array, path) if isinstance(array, dict) else np.save(path, array))
    return paths


def write_safetensors(path, header, content):
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + content)


class BufferReusingLoader:
    """A repeatable iterable that yields every batch in the same buffer."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        buffer = np.empty(max(batch.size for batch in self.batches), self.batches[0].dtype)
        for batch in self.batches:
            buffer[: batch.size] = batch.ravel()
            yield buffer[: batch.size].reshape(batch.shape)


def open_source(source_type, directory, shards, masks, **options):
    pairs = [{"acts": shard, "mask": mask} for shard, mask in zip(shards, masks, strict=True)]
    match source_type:
        case "npy":
            save_shards(directory, shards), save_shards(directory, masks, "mask-{}.npy")
            return Activations(directory, mask="mask-*.npy", **options)
        case "safetensors":
            return Activations(save_shards(directory, pairs, "{}.safetensors"), mask="mask", **options)
        case "list":
            return Activations(shards, mask=masks, **options)
        case "loader":
            return Activations(BufferReusingLoader(shards), mask=masks, **options)
    return Activations(type("Dicts", (), {"__iter__": lambda _: iter(pairs)})(), mask="mask", **options)


@pytest.mark.parametrize("source_type", ["npy", "safetensors", "list", "loader", "dicts"])
@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    shapes=st.lists(st.tuples(st.integers(0, 9), st.integers(2, 7)), max_size=4),
    skip=st.integers(0, 2),
    batch_size=st.integers(1, 9),
    buffer_bytes=st.sampled_from([1, 900, 4000, 1 << 20]),
    seed=st.integers(0, 99),
)
def test_each_selected_row_is_read_once_and_has_its_origin(
    tmp_path_factory, source_type, shapes, skip, batch_size, buffer_bytes, seed
):
    random, shapes = np.random.default_rng(seed), [*shapes, (3, 4)]
    shards = [make_indexed_rows(*shape, 3, start=100 * i) for i, shape in enumerate(shapes)]
    masks = [random.random(shape) < 0.7 for shape in shapes]
    masks[-1][0] = True
    locations = [(i, s, p) for i, mask in enumerate(masks) for s, p in np.argwhere(mask).tolist() if p >= skip]
    expected = np.array([shards[i][s, p] for i, s, p in locations])
    for shard, mask in zip(shards, masks, strict=True):
        shard[~mask] = shard[:, :skip] = np.nan
    data = open_source(
        source_type, tmp_path_factory.mktemp("shards"), shards, masks, skip=skip, buffer_bytes=buffer_bytes
    )

    sample = data.sample(5)[:, 0]
    assert len(set(sample) & set(expected[:, 0])) == len(sample) == min(5, len(expected))
    assert (data.width, data.n_rows) == (3, None if source_type in ("loader", "dicts") else len(expected))
    np.testing.assert_array_equal(read_sequentially(data), expected)
    origins = data.origin(np.arange(len(expected)))
    assert [(int(Path(o.file).stem[-1]), o.sequence, o.position) for o in origins] == locations

    windows = read_shuffled(data, seed, 1, batch_size)
    assert all(len(window) % batch_size == 0 for window in windows[:-1])
    np.testing.assert_array_equal(np.sort(np.concatenate(windows), axis=0), expected)
    first_row = batch_size * random.integers(len(expected) // batch_size + 2)
    resumed = np.concatenate([expected[:0], *read_shuffled(data, seed, 1, batch_size, first_row)])
    np.testing.assert_array_equal(resumed, np.concatenate(windows)[first_row:])


def test_batches_mix_all_shards_and_each_pass_has_a_new_order(tmp_path):
    save_shards(tmp_path, [np.full((2000, 4), i, np.float16) for i in range(12)])
    data = Activations(tmp_path, buffer_bytes=100_000)
    passes = [read_shuffled(data, seed, pass_number, 256) for seed, pass_number in [(0, 0), (0, 1), (1, 0)]]
    assert len(passes[0]) > 10
    assert min(len(set(window[:256, 0])) for window in passes[0]) >= 11
    assert not any(np.array_equal(a[0], b[0]) for a, b in itertools.combinations(passes, 2))


def test_stream_mixes_rows_from_before_and_after_a_refill():
    windows = read_shuffled(Activations(iter(np.split(make_indexed_rows(4000, 4), 100)), buffer_bytes=64_000), 0, 0, 50)
    assert np.ptp(windows[3][:50]) > 1000  # The capacity of the buffer.


def test_in_memory_array_is_not_copied_and_its_file_gives_the_same_order(tmp_path):
    x = make_indexed_rows(100, 6)[:, ::2]
    ((rows, order),) = Activations(x, buffer_bytes=1).shuffled(3, 0, 8)
    assert np.shares_memory(rows, x)
    assert order.dtype == np.int64
    np.testing.assert_array_equal(read_shuffled(Activations(save_shards(tmp_path, [x])), 3, 0, 8), [x[order]])


def test_resuming_reads_no_skipped_window(tmp_path):
    x = make_indexed_rows(1000, 4)
    windows = read_shuffled(Activations(save_shards(tmp_path, [x]), buffer_bytes=8000), 0, 0, 10)
    x[windows[0][:, 0].astype(int)] = np.nan
    resumed = read_shuffled(Activations(save_shards(tmp_path, [x]), buffer_bytes=8000), 0, 0, 10, len(windows[0]))
    np.testing.assert_array_equal(np.concatenate(resumed), np.concatenate(windows[1:]))


def test_sample_covers_all_shards_and_is_deterministic():
    data = Activations(np.split(make_indexed_rows(1000, 2), 10))
    assert len(set(data.sample(100)[:, 0] // 100)) == 10
    np.testing.assert_array_equal(data.sample(100), data.sample(100))


def test_sample_consumes_no_row_and_an_exhausted_iterator_raises():
    x = make_indexed_rows(100, 2)
    data = Activations(iter(BufferReusingLoader(np.split(x, 20))))
    assert not data.repeatable
    assert len(data.sample(7)) == 7
    np.testing.assert_array_equal(read_sequentially(data), x)
    with pytest.raises(ValueError, match="only once"):
        read_sequentially(data)


def test_infinite_stream_is_read_only_as_far_as_needed():
    counter = itertools.count()
    data = Activations((make_indexed_rows(10, 4) for _ in counter), buffer_bytes=6400)
    data.sample(20), next(data.shuffled(0, 0, 10))
    assert next(counter) == 10


@pytest.mark.parametrize("buffer_bytes", [1000, 1 << 20])
def test_iterator_keeps_the_rows_beyond_max_rows(buffer_bytes):
    x = make_indexed_rows(12, 5, 2)
    mask, batches = x[..., 0] % 7 > 0, iter(BufferReusingLoader(np.split(x, 4)))
    data, expected = Activations(batches, mask=mask, buffer_bytes=buffer_bytes), x[mask]
    for start, stop in (0, 17), (17, 19), (19, 30):
        rows = np.concatenate(read_shuffled(data, 0, 0, 4, 0, stop - start))
        np.testing.assert_array_equal(np.sort(rows, axis=0), expected[start:stop])
    np.testing.assert_array_equal(read_sequentially(data), expected[30:])
    assert data.origin([0]).tolist() == [("Batch 2", 1, 1)]


X = make_indexed_rows(6, 3)


@pytest.mark.parametrize(
    "source",
    [
        X.tolist(),
        list(X),
        X.reshape(2, 3, 3).tolist(),
        pd.DataFrame(X),
        X.astype(object),
        X.astype(">f4"),
        X.astype(np.uint8),
        np.asfortranarray(X.reshape(2, 3, 3)),
        {"acts": X, "tokens": np.ones((6, 3), int)},
        [(X[:2], np.ones(2)), (X[2:], np.ones(4))],
        [X[:2].astype(np.float16), X[2:]],
    ],
    ids=lambda source: type(source).__name__,
)
def test_each_array_type_yields_its_rows(source):
    data = Activations(source)
    np.testing.assert_array_equal(read_sequentially(data), X)
    assert read_shuffled(data, 0, 0, 2)[0].dtype.isnative


def test_stream_keeps_the_precision_of_a_later_batch():
    (window,) = read_shuffled(Activations(iter([np.ones((1, 1), np.float16), np.full((1, 1), 1e10)])), 0, 0, 1)
    assert sorted(window[:, 0]) == [1, 1e10]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float8_e4m3fn"])
def test_tensors_that_require_grad_and_data_loaders_are_read(dtype):
    torch = pytest.importorskip("torch")
    x = torch.randn(5, 4, 3, generator=torch.manual_seed(0)).to(getattr(torch, dtype)).requires_grad_()
    expected, mask = x.detach().float().numpy()[:, 1:].reshape(-1, 3), torch.arange(4).expand(5, 4).clamp(max=1)
    np.testing.assert_array_equal(read_sequentially(Activations(x, mask=mask)), expected)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x.detach(), mask), batch_size=2)
    data = Activations(loader, key=0, mask=1)
    assert data.repeatable
    np.testing.assert_array_equal([read_sequentially(data), read_sequentially(data)], [expected, expected])


def test_bfloat16_files_are_read_without_pytorch(tmp_path):
    bits = np.array([[0x3F80, 0xC049], [0x7F7F, 0x0000]], "<u2")
    header = {"a": {"dtype": "BF16", "shape": [2, 2], "data_offsets": [0, 8]}}
    write_safetensors(tmp_path / "0.safetensors", header, bits.tobytes())
    np.save(tmp_path / "1.npy", bits.view("V2"))
    np.testing.assert_array_equal(read_sequentially(Activations(tmp_path)), 2 * [[1, -3.140625], [255 * 2.0**120, 0]])


def test_bfloat16_array_and_its_mapped_file_are_upcast_to_float32(tmp_path):
    x = X.astype(ml_dtypes.bfloat16)
    for source in x, x.T.copy().T, save_shards(tmp_path, [x]):
        np.testing.assert_array_equal(read_sequentially(Activations(source)), X, strict=True)


def test_images_in_an_idx_file_are_rows(tmp_path):
    (tmp_path / "images").write_bytes(struct.pack(">4B3I", 0, 0, 8, 3, 2, 2, 3) + bytes(range(12)))
    np.testing.assert_array_equal(read_sequentially(Activations(tmp_path / "images")), np.arange(12).reshape(2, 6))


def test_directory_is_read_in_natural_order_and_other_files_are_ignored(tmp_path):
    save_shards(tmp_path, np.split(make_indexed_rows(12, 2), 12))
    (tmp_path / "config.json").write_text("{}"), (tmp_path / "._acts-0.npy").write_text("?")
    for source in tmp_path, str(tmp_path), tmp_path.glob("acts*"):
        np.testing.assert_array_equal(read_sequentially(Activations(source)), make_indexed_rows(12, 2))


@pytest.mark.parametrize("positions", [3, 4])
def test_token_files_raise_unless_pattern_excludes_them(tmp_path, positions):
    save_shards(tmp_path, [make_indexed_rows(2, positions, 4)])
    save_shards(tmp_path, [np.ones((2, positions), int)], "tokens-{}.npy")
    with pytest.raises(ValueError, match=r"tokens-0.npy .* pattern"):
        Activations(tmp_path)
    assert Activations(tmp_path, pattern="acts-*").n_rows == 2 * positions


def test_one_mask_applies_to_all_shards(tmp_path):
    x = make_indexed_rows(6, 2, 3)
    mask = x[..., 0] % 3 == 0
    paths, (mask_file,) = save_shards(tmp_path, np.split(x, 3)), save_shards(tmp_path, [mask], "mask.npy")
    for source, mask_argument in itertools.product([tmp_path, paths], [mask_file, "mask.npy", str(mask_file)]):
        np.testing.assert_array_equal(read_sequentially(Activations(source, mask=mask_argument)), x[mask])
    np.testing.assert_array_equal(read_sequentially(Activations(iter(np.split(x, 3)), mask=mask)), x[mask])


@pytest.mark.parametrize("mode", ["r", "c"])
def test_memmap_and_its_slices_are_read(tmp_path, mode):
    memmap = np.load(*save_shards(tmp_path, [X]), mmap_mode=mode)
    if mode == "c":
        memmap[0] = 9
    for array in memmap, memmap[2:], memmap.T, memmap[::-2]:
        np.testing.assert_array_equal(read_sequentially(Activations(array)), array)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("value", "description"), [(np.nan, "NaN"), (-np.nan, "NaN"), (np.inf, "inf"), (-np.inf, "inf")]
)
def test_non_finite_value_is_located(tmp_path, dtype, value, description):
    finite = np.full((4, 5, 3), np.finfo(dtype).max) * np.array([1, -1, 0], dtype)
    non_finite = finite.copy()
    non_finite[2, 3, 1] = value
    for source, message in [
        (
            save_shards(tmp_path, [finite, non_finite]),
            f"acts-1.npy has {description}.* in sequence 2, position 3, column 1",
        ),
        (BufferReusingLoader([finite, finite, non_finite]), f"Batch 2 has {description}.* in sequence 2, position 3"),
        (non_finite.reshape(-1, 3), f"X has {description}.* in row 13, column 1"),
    ]:
        for read in read_sequentially, lambda data: read_shuffled(data, 0, 0, 4):
            with pytest.raises(ValueError, match=message):
                read(Activations(source))


@pytest.mark.parametrize("name", ["{}.npy", "{}.safetensors"])
@pytest.mark.parametrize("byte_count", [0, 5, 30, -1])
def test_truncated_shard_raises_on_opening(tmp_path, name, byte_count):
    *_, last = save_shards(tmp_path, 3 * [X if name.endswith("npy") else {"a": X}], name)
    last.write_bytes(last.read_bytes()[:byte_count])
    with pytest.raises(ValueError, match=last.name):
        Activations(tmp_path)


def test_shard_modified_after_opening_raises(tmp_path):
    (path,) = save_shards(tmp_path, [X])
    data = Activations(path)
    os.truncate(path, 140)
    with pytest.raises(ValueError, match="acts-0.npy has changed"):
        read_sequentially(data)


@pytest.mark.parametrize(("shape", "n_bytes"), [([1 << 40, 4], 1 << 44), ([1 << 40, 0, 4], 0), ([0, 1 << 40, 4], 0)])
def test_huge_declared_shape_allocates_nothing(tmp_path, shape, n_bytes):
    header = {"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, n_bytes]}}
    write_safetensors(tmp_path / "huge.safetensors", header, b"")
    with pytest.raises(ValueError, match="huge.safetensors"):
        Activations(tmp_path, skip=1)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (X[:0], {}, "X has no rows"),
        ([], {}, "no rows"),
        (iter([]), {}, "no rows"),
        (X[None], {"skip": 6}, "no rows that mask and skip keep"),
        (X[0], {}, r"shape \(3,\)"),
        (None, {}, r"shape \(\)"),
        (X * 1j, {}, "real numbers"),
        ([["a", "b"]], {}, "real numbers"),
        (X, {"skip": 1}, "skip needs"),
        (X[None], {"skip": -1}, "skip must"),
        (X, {"pattern": "*"}, "not a directory"),
        (X, {"key": "a"}, "no tensor 'a'. It contains one array"),
        ({"a": X, "b": X}, {}, "contains 'a', 'b'. Set key"),
        ({"a": X}, {"mask": "m"}, "no tensor 'm'. It contains 'a'"),
        (X, {"mask": np.ones(5)}, r"shape \(5,\), but its rows need \(6,\)"),
        (X, {"mask": np.ones(7)}, "length 7, but the data has 6"),
        (X, {"mask": np.arange(6)}, "contains 2"),
        (X, {"mask": "absent-*.npy"}, "matches the mask"),
        ([X, X], {"mask": 3 * [np.ones(6)]}, "3 masks for 2 shards"),
        ([X, X, X], {"mask": 2 * [np.ones(6)]}, "none for Batch 2"),
        ([X, X[:, :2]], {}, "Batch 1 has width 2, but Batch 0 has 3"),
    ],
)
def test_invalid_argument_raises_with_its_cause(source, options, message):
    with pytest.raises(ValueError, match=message):
        Activations(source, **options)


def test_padding_in_top_rows_has_no_origin():
    assert Activations(X).origin([[4, -1]]).tolist() == [[("X", 4, 0), (None, -1, -1)]]


def test_other_invalid_arguments_raise(tmp_path):
    with pytest.raises(ValueError, match="no .npy or .safetensors file"):
        Activations(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        Activations(tmp_path / "absent", pattern="*.npy")
    with pytest.raises(TypeError, match="sparse"):
        Activations(sparse.csr_array(X))
    with pytest.raises(IndexError, match="no row 6"):
        Activations(X).origin([0, 6])
    with pytest.raises(ValueError, match="multiple of batch_size"):
        Activations(X).shuffled(0, 0, 4, first_row=2)


@pytest.mark.parametrize("wrap", [list, iter])
def test_small_data_does_not_allocate_the_full_buffer(wrap):
    tracemalloc.start()
    read_shuffled(Activations(wrap([X, X])), 0, 0, 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak memory from /proc.")
def test_resident_memory_and_open_files_stay_bounded(tmp_path):
    save_shards(tmp_path, 200 * [np.ones((2, 256), np.float32)])
    np.lib.format.open_memmap(tmp_path / "large.npy", "w+", np.float32, (1 << 18, 256))  # A sparse file of 256 MB.
    script = """
import re, resource, sys
from deltaprop.files.activations import Activations
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before, data = peak(), Activations(sys.argv[1], buffer_bytes=8 << 20)
data.sample(4000)
print(sum(len(order) for _, order in data.shuffled(0, 0, 64)), (peak() - before) >> 10)
"""
    n_rows, megabytes = map(int, subprocess.check_output([sys.executable, "-c", script, tmp_path]).split())
    assert n_rows == (1 << 18) + 400
    assert megabytes < 128  # How much a page fault maps at once depends on the system.
