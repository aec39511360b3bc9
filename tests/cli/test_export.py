import numpy as np
import pytest

import deltaprop as dp


@pytest.fixture
def model(shell):
    model = dp.SparseAutoencoder.from_weights(dp.TopK(1), np.eye(3), np.ones(3), 2 * np.eye(3), np.ones(3))
    model.set_params(metadata={"hook": "h.2"}).save("m")
    return model


def test_model_converts_between_formats(shell, model):
    shell.expect_success("export m --format saelens --out first")
    shell.expect_success("export first --format sparsify --out second")
    loaded = dp.load("second")
    assert loaded.transform([[1, 5, 2]]).toarray().tolist() == [[0, 6, 0]]
    assert loaded.metadata["hook"] == "h.2"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("export m --format pickle --out x", "no format 'pickle'"),
        ("export m --format saelens --out m", "overwrite the model"),
        ("export m --format saelens --out net", "net: File exists"),
        ("export net --format saelens --out x", "not a Network"),
    ],
)
def test_failure_is_one_line(shell, model, command, cause):
    dp.Network([2, 2]).save("net")
    assert cause in shell.expect_failure(command)
