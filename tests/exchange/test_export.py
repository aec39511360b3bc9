import errno
import os

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

import deltaprop as dp
from deltaprop.exchange.export import export


@pytest.mark.parametrize(
    ("sparsity", "options", "to", "message"),
    [
        (dp.TopK(3), {}, "pickle", "no format 'pickle'. Choose from .*saelens"),
        (dp.KL(0.1, 1.0), {}, "saelens", "cannot store KL"),
        (dp.KL(0.1, 1.0), {}, "sparsify", "cannot store KL"),
        (dp.TopK(3), {"threshold": np.ones(20)}, "saelens", "TopK that also has thresholds"),
        (dp.L1(1.0), {}, "sparsify", "cannot store L1"),
        (dp.BatchTopK(3), {}, "sparsify", "cannot store BatchTopK"),
        (dp.JumpReLU(1.0), {}, "sparsify", "cannot store JumpReLU"),
    ],
)
def test_unsupported_export_names_the_cause_and_writes_nothing(sparsity, options, to, message, autoencoder, tmp_path):
    with pytest.raises(ValueError, match=message):
        export(autoencoder(sparsity, **options), tmp_path / "out", to)
    assert not (tmp_path / "out").exists()


def test_network_and_unfitted_autoencoder_are_rejected(tmp_path):
    with pytest.raises(ValueError, match="not a Network"):
        export(dp.Network([2, 2]), tmp_path, "saelens")
    with pytest.raises(NotFittedError):
        export(dp.SparseAutoencoder(), tmp_path, "saelens")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_failed_export_leaves_the_previous_one_intact(autoencoder, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    export(autoencoder(dp.TopK(3)), tmp_path, "saelens")
    before = read_files(tmp_path)
    with pytest.raises(ValueError, match="contains a saelens model"):
        export(autoencoder(dp.TopK(4)), tmp_path, "sparsify")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        export(autoencoder(dp.TopK(4)), tmp_path, "saelens")
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("name", ["cfg.json", "sae_weights.safetensors"])
def test_truncated_file_is_named(name, autoencoder, tmp_path):
    export(autoencoder(dp.TopK(3)), tmp_path, "saelens")
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size - 1)
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        dp.load(tmp_path)
