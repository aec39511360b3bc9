"""Saved models of each type and IDX files, corrupted at random and opened under a memory limit."""

import gzip
import random
import struct
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import deltaprop as dp
from deltaprop.serialization.archive import read_archive, write_archive
from deltaprop.serialization.values import decode_value

TEST_DIRECTORY = Path(__file__).parent
NETWORKS = ["training/saved/built-in-1", "exchange/saved/mlp-classifier-1", "exchange/saved/mlp-regressor-1"]
AUTOENCODERS = ["estimators/autoencoder/saved/TopK-1", "estimators/autoencoder/saved/KL-1"]
TABULAR = ["estimators/tabular/saved/classifier-1", "estimators/tabular/saved/regressor-1"]
MODELS = NETWORKS + AUTOENCODERS + TABULAR


def get_saved_path(name):
    return TEST_DIRECTORY / f"{name}.safetensors"


@contextmanager
def limit_memory():
    """On Linux, the process may grow by 256 MB."""
    if sys.platform != "linux":
        yield
        return
    import resource

    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (size + 2**28, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def try_read(read, path):
    """Return `read(path)`, or None if it raises a one-line `ValueError`."""
    try:
        with limit_memory():
            return read(path)
    except ValueError as error:
        assert "\n" not in str(error)  # noqa: PT017
        return None


def iter_mutations(content, header_bytes, count):
    """Yield copies with a byte range overwritten, inserted or removed, half of them within the header."""
    rng = random.Random(0)
    for _ in range(count):
        offset, length = rng.randrange(rng.choice([header_bytes, len(content)])), rng.choice([1, 1, 2, 4, 8, 100])
        replacement = rng.choice([rng.randbytes(length), b"\xff" * length, b"9" * length, bytes(length), b""])
        mutation = content[:offset] + replacement + content[offset + rng.choice([length, length, 0, len(content)]) :]
        if mutation != content:
            yield mutation


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems enforce no RLIMIT_AS.")
def test_memory_limit_is_enforced():
    with pytest.raises(MemoryError), limit_memory():
        np.zeros(2**30, np.uint8)


@pytest.mark.parametrize("name", MODELS)
def test_randomly_corrupted_model_raises(name, tmp_path):
    content = get_saved_path(name).read_bytes()
    for mutation in iter_mutations(content, 200, 300):
        (tmp_path / "m").write_bytes(mutation)
        assert try_read(dp.load, tmp_path / "m") is None


@pytest.mark.parametrize(
    "compress", [bytes, lambda content: gzip.compress(content, mtime=0)], ids=["uncompressed", "gzip"]
)
def test_randomly_corrupted_idx_file_raises_or_is_read_completely(compress, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(5, 4, 3), dtype=np.uint8)
    for mutation in iter_mutations(compress(struct.pack(">xxBB3I", 8, 3, *pixels.shape) + pixels.tobytes()), 16, 1500):
        (tmp_path / "x").write_bytes(mutation)
        if (array := try_read(dp.read_array, tmp_path / "x")) is not None:
            # Only gzip has a checksum.
            expected = mutation[4 + 4 * mutation[3] :] if compress is bytes else pixels.tobytes()
            assert array.astype(array.dtype.newbyteorder(">")).tobytes() == expected


@pytest.mark.parametrize("name", NETWORKS + AUTOENCODERS)
@pytest.mark.parametrize("moment_count", [3, 2**24, 2**40])
def test_invalid_moment_count_raises_before_allocation(name, moment_count, tmp_path):
    model_type, config, arrays = read_archive(get_saved_path(name))
    config["optimizer"]["moments"] = moment_count
    write_archive(tmp_path / "m", model_type, config, arrays)
    assert try_read(dp.load, tmp_path / "m") is None


def iter_json_entries(value):
    """Yield the container and key of each entry of nested JSON, for only the first two items of a list."""
    for key in list(value) if isinstance(value, dict) else range(len(value[:2])) if isinstance(value, list) else ():
        yield value, key
        yield from iter_json_entries(value[key])


@pytest.mark.parametrize("name", MODELS)
def test_invalid_config_with_a_valid_checksum_loads_or_raises_a_one_line_error(name, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda file: None)
    model_type, config, arrays = read_archive(get_saved_path(name))
    for container, key in iter_json_entries(config):
        original = container[key]
        for container[key] in 2**24, 2**40, None:
            write_archive(tmp_path / "m", model_type, config, arrays)
            try_read(dp.load, tmp_path / "m")
        container[key] = original


@pytest.mark.parametrize("name", MODELS)
def test_parameter_that_is_missing_or_too_small_raises_instead_of_broadcasting(name, tmp_path):
    model_type, config, arrays = read_archive(get_saved_path(name))
    for key in [key for key in sorted(arrays) if "biases" in key and arrays[key].size > 1]:
        others = {other: array for other, array in arrays.items() if other != key}
        for stored in others, others | {key: arrays[key][:1]}:
            write_archive(tmp_path / "m", model_type, config, stored)
            assert try_read(dp.load, tmp_path / "m") is None


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("name", MODELS)
def test_load_leaves_the_file_neither_open_nor_mapped(name):
    model = dp.load(get_saved_path(name))
    open_paths = [
        Path("/proc/self/maps").read_text(),
        *(str(link.resolve()) for link in Path("/proc/self/fd").iterdir()),
    ]
    assert model is not None
    assert get_saved_path(name).name not in "".join(open_paths)


def test_oversized_string_dtype_is_not_allocated():
    names = decode_value({"array": ["<U500000000", ["cat", "dog"]]}, ())
    assert (names.tolist(), names.nbytes) == (["cat", "dog"], 24)
