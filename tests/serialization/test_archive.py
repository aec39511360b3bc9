import hashlib
import json
import pickle
from collections import Counter

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis.extra import numpy as hnp
from hypothesis.strategies import sampled_from

from deltaprop.serialization import archive
from deltaprop.serialization.archive import read_archive, write_archive

CONFIG = {"sizes": [3, 2], "classes": ["été", 'a "b"'], "rate": 0.1, "state": 2**127 + 1, "cost": None}
ARRAYS = {"weights": np.arange(6, dtype=np.float32).reshape(2, 3), "biases": np.array([0.5, -1.0])}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    write_archive(path, "network", CONFIG, ARRAYS)
    return path


def get_read_error(path, content):
    """Return the error message for a file with this content, without the path."""
    path.write_bytes(content)
    with pytest.raises(ValueError, match=path.name) as caught:
        read_archive(path)
    assert "\n" not in str(caught.value)
    return str(caught.value).removeprefix(f"{path} ")


def test_model_type_config_and_arrays_round_trip(path):
    np.testing.assert_equal(tuple(read_archive(path)), ("network", CONFIG, ARRAYS))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    array=hnp.arrays(
        sampled_from(["?", "u1", "<i8", ">i4", "<f2", "<f4", ">f8"]), hnp.array_shapes(min_dims=0, min_side=0)
    ),
    view=sampled_from([np.asarray, np.transpose, np.flip, lambda a: np.broadcast_to(a, (2, *a.shape))]),
)
def test_array_of_any_memory_layout_round_trips(tmp_path_factory, array, view):
    path = tmp_path_factory.getbasetemp() / "layout.safetensors"
    write_archive(path, "test", {}, {"a": view(array)})
    expected = np.asarray(view(array)).astype(array.dtype.newbyteorder("="))
    np.testing.assert_array_equal(read_archive(path).arrays["a"], expected, strict=True)


def test_file_is_laid_out_as_documented(path):
    with safetensors.safe_open(path, "np") as file:
        description = json.loads(file.metadata()["deltaprop"])
    checksum = hashlib.sha256(path.read_bytes().replace(description["checksum"].encode(), b"")).hexdigest()
    assert description == {"checksum": checksum, "version": 2, "model_type": "network", "config": CONFIG}
    np.testing.assert_equal(safetensors.numpy.load_file(path), ARRAYS)


def test_equal_contents_give_equal_bytes(path):
    write_archive(path.with_name("again"), "network", CONFIG, dict(reversed(ARRAYS.items())))
    assert path.with_name("again").read_bytes() == path.read_bytes()


def test_arrays_are_writable_and_independent_of_the_file(path):
    weights = read_archive(path).arrays["weights"]
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    weights += 1
    np.testing.assert_array_equal(weights, ARRAYS["weights"] + 1)


@pytest.mark.parametrize("flipped_bits", [0x01, 0x02, 0x20, 0x29, 0x80])  # 0x29 turns the padding's spaces into tabs.
def test_every_modified_byte_is_detected(path, flipped_bits):
    content = path.read_bytes()
    reasons = Counter(
        get_read_error(path, content[:at] + bytes([byte ^ flipped_bits]) + content[at + 1 :]).startswith("has changed")
        for at, byte in enumerate(content)
    )
    assert reasons[False] <= 4  # A larger version or end offset looks just like a newer or a shorter file.


def test_appended_byte_is_detected(path):
    assert get_read_error(path, path.read_bytes() + b" ").startswith("has changed")


def test_every_truncation_is_reported_as_truncation(path):
    content = path.read_bytes()
    for length in range(len(content)):
        assert get_read_error(path, content[:length]).startswith("is truncated")


def test_newer_format_version_is_reported(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT_VERSION", 3)
        write_archive(path, "network", CONFIG, ARRAYS)
    assert "version 3, which is newer" in get_read_error(path, path.read_bytes())


@pytest.mark.parametrize(
    "content",
    [
        b"height,weight\n180,80\n",
        pickle.dumps(ARRAYS),
        safetensors.numpy.save(ARRAYS),
        safetensors.numpy.save(ARRAYS, {"format": "pt"}),
    ],
    ids=["text", "pickle", "bare safetensors", "another library's safetensors"],
)
def test_unrelated_file_is_reported_as_not_a_model(path, content):
    assert get_read_error(path, content) == "is not a deltaprop model file."


def build_checksummed_file(header, data):
    """Return a file with this header and a valid checksum."""
    text = json.dumps(header, separators=(",", ":")).encode()
    content = len(text).to_bytes(8, "little") + text + data
    return content.replace(b"#" * 64, hashlib.sha256(content.replace(b"#" * 64, b"")).hexdigest().encode())


@pytest.mark.parametrize(
    ("overrides", "entry"),
    [
        ({}, {"shape": [2**40]}),
        ({}, {"shape": [2**40], "data_offsets": [0, 2**42]}),
        ({}, {"shape": [2**63 + 1, 2]}),  # The product overflows to 2.
        ({}, {"shape": [1] * 99 + [2]}),
        ({}, {"shape": [-1]}),
        ({}, {"shape": [4], "dtype": "BF16"}),
        ({}, {"shape": [8], "dtype": "F8_E4M3"}),
        ({"model_type": 7}, {}),
        ({"config": None}, {}),
        ({"version": "1"}, {}),
    ],
    ids=str,
)
def test_invalid_header_with_a_valid_checksum_is_rejected(path, overrides, entry):
    def build_content(overrides, entry):
        description = {"checksum": "#" * 64, "version": 2, "model_type": "test", "config": {}} | overrides
        metadata = {"deltaprop": json.dumps(description, separators=(",", ":"))}
        array = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | entry
        return build_checksummed_file({"__metadata__": metadata, "a": array}, bytes(8))

    path.write_bytes(build_content({}, {}))
    assert read_archive(path).arrays["a"].tolist() == [0, 0]
    get_read_error(path, build_content(overrides, entry))


def test_failed_write_leaves_the_old_file(path):
    before = path.read_bytes()
    with pytest.raises(TypeError):
        write_archive(path, "network", {"activation": print}, ARRAYS)
    assert path.read_bytes() == before
