import numpy as np
import pytest

import deltaprop as dp
from deltaprop.serialization.archive import write_archive

X = np.random.default_rng(0).normal(size=(20, 3))
Y = np.arange(20) % 2


class Softsign(dp.Activation):
    def value(self, xp, z):
        return z / (1 + xp.abs(z))

    def slope(self, xp, z, a):
        return (1 - xp.abs(a)) ** 2


def test_loaded_network_predicts_and_resumes_as_the_saved_one(tmp_path):
    net = dp.Network([3, 5, 2], input_shift=[1, 2, 3], input_scale=2, classes=["no", "yes"], seed=0)
    net.fit(X, Y, batch_size=8, epochs=2)
    net.save(tmp_path / "m")
    loaded = dp.load(tmp_path / "m")
    for each in net, loaded:
        each.fit(X, Y, batch_size=8, epochs=2)
    np.testing.assert_array_equal(loaded.predict(X), net.predict(X))
    assert (loaded.classes, loaded.history) == (("no", "yes"), net.history)


def test_load_applies_its_device_and_n_jobs_arguments(tmp_path):
    dp.Network([3, 2], n_jobs=2).save(tmp_path / "m")
    loaded = dp.load(tmp_path / "m", device="numpy", n_jobs=1)
    assert (loaded.device, loaded.n_jobs) == ("numpy", 1)


def test_custom_activation_is_required_and_then_used(tmp_path):
    net = dp.Network([3, 1], output=Softsign(), dtype="float64", seed=0)
    net.save(tmp_path / "m")
    with pytest.raises(ValueError, match="Softsign"):
        dp.load(tmp_path / "m")
    z = X @ net.weights[0].T
    np.testing.assert_allclose(dp.load(tmp_path / "m", formulas=[Softsign()]).predict(X), z / (1 + abs(z)))


def test_unknown_model_type_is_named_in_the_error(tmp_path):
    write_archive(tmp_path / "m", "forest", {}, {})
    with pytest.raises(ValueError, match="'forest'"):
        dp.load(tmp_path / "m")
