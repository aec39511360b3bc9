import sys

import numpy as np
import onnx
import pytest
from scipy import sparse

import deltaprop as dp
from deltaprop.cli.app import run
from deltaprop.formulas.activations import ACTIVATIONS
from deltaprop.formulas.math import PRIMITIVES
from tests.estimators.autoencoder.cases import X, create_sae, for_each_sparsity

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
ROWS = np.random.default_rng(0).normal(0, 3, (40, 5))


def run_onnx(path, x):
    onnx.checker.check_model(path, full_check=True)
    session = pytest.importorskip("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])
    dtype = np.float64 if session.get_inputs()[0].type == "tensor(double)" else np.float32
    return dict(
        zip([output.name for output in session.get_outputs()], session.run(None, {"X": x.astype(dtype)}), strict=True)
    )


@pytest.fixture
def export_and_run(tmp_path):
    def export_and_run(model, x):
        dp.export(model, tmp_path / "model.onnx", format="onnx")
        return run_onnx(tmp_path / "model.onnx", x)

    return export_and_run


def assert_matches(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_built_in_activation_matches_predict(export_and_run, activation, dtype):
    net = dp.Network([5, 9, 3], activation, "identity", dtype=dtype, seed=0)
    assert_matches(export_and_run(net, ROWS)["outputs"], net.predict(ROWS))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("primitive", PRIMITIVES)
def test_custom_activation_with_any_primitive_matches_predict(export_and_run, primitive, dtype):
    class CustomActivation(dp.Activation):
        def value(self, xp, z):
            flags = ((z > 1) & (z != 2)) | ~(z >= -1) | (z <= 0.1) & (z < 0.2)
            operands = {"where": (flags, z, 0.5), "maximum": (z, 0.3), "minimum": (z, 0.3)}
            return z / 9 + getattr(xp, primitive)(*operands.get(primitive, [z * z / 9 + 1e-6]))

        def slope(self, xp, z, a):
            return 1

    net = dp.Network([5, 3], output=CustomActivation(), dtype=dtype, seed=0)
    assert_matches(export_and_run(net, ROWS)["outputs"], net.predict(ROWS))


@pytest.mark.parametrize("shift", [2, 1.7e9])
def test_graph_includes_input_scaling_and_class_names(export_and_run, shift):
    net = dp.Network([5, 8, 3], input_shift=shift, input_scale=[1, 2, 3, 4, 5], classes=["ant", "bée", "cat"], seed=0)
    results, outputs = export_and_run(net, ROWS + shift), net.predict(ROWS + shift)
    assert_matches(results["outputs"], outputs)
    assert results["label"].tolist() == [net.classes[index] for index in outputs.argmax(axis=1)]


@pytest.mark.parametrize(
    "y", [np.where(ROWS[:, 0] > 0, "yes", "no"), ROWS[:, :3].argmax(axis=1) * 5 - 2, ROWS[:, 0] > 0, ROWS[:, :3] > 0]
)
def test_classifier_matches_predict_and_predict_proba(export_and_run, y):
    model = dp.MLPClassifier(7, max_iter=30, learning_rate_init=0.03, random_state=0).fit(ROWS, y)
    results = export_and_run(model, ROWS)
    assert_matches(results["probabilities"], model.predict_proba(ROWS))
    assert results["label"].tolist() == model.predict(ROWS).tolist()


@pytest.mark.parametrize("y", [ROWS[:, 0], ROWS[:, :2]])
def test_regressor_matches_predict(export_and_run, y):
    model = dp.MLPRegressor(hidden_layer_sizes=7, max_iter=5, random_state=0).fit(ROWS.astype(np.float32), y)
    assert_matches(export_and_run(model, ROWS)["predictions"], model.predict(ROWS))


@for_each_sparsity
def test_autoencoder_matches_transform_and_inverse_transform(export_and_run, sparsity):
    model, x = create_sae(sparsity, scale_inputs=True).fit(X), X[:50].astype(np.float32)
    results, latents = export_and_run(model, x), model.transform(x)
    assert_matches(results["latents"], sparse.csr_array(latents).toarray())
    assert_matches(results["reconstruction"], model.inverse_transform(latents))


@pytest.mark.parametrize("skip_connection", [False, True])
def test_transcoder_matches_transform_and_predict(export_and_run, skip_connection):
    model = dp.Transcoder(12, dp.TopK(3), skip_connection, batch_size=8, random_state=0, device="numpy")
    results = export_and_run(model.fit(ROWS + 2, 20 * np.tanh(ROWS[:, :3]) - 7), ROWS)
    assert_matches(results["latents"], model.transform(ROWS).toarray())
    assert_matches(results["predictions"], model.predict(ROWS))


def test_export_command_writes_an_equivalent_graph(tmp_path):
    net = dp.Network([5, 2], seed=0)
    net.save(tmp_path / "m")
    assert run(["export", str(tmp_path / "m"), "--format", "onnx", "--out", str(tmp_path / "m.onnx")]) == 0
    assert_matches(run_onnx(tmp_path / "m.onnx", ROWS)["outputs"], net.predict(ROWS))


def test_unsupported_export_raises_an_error_and_writes_nothing(monkeypatch, tmp_path):
    with pytest.raises(ValueError, match="not a dict"):
        dp.export({}, tmp_path / "m", format="onnx")
    with pytest.raises(ValueError, match="not fitted"):
        dp.export(dp.MLPRegressor(), tmp_path / "m", format="onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    for name in "onnx", "onnx_graph", "onnx_ops":
        monkeypatch.delitem(sys.modules, f"deltaprop.exchange.{name}")
    with pytest.raises(ValueError, match="pip install onnx"):
        dp.export(dp.Network([2, 2]), tmp_path / "m", format="onnx")
    assert not list(tmp_path.iterdir())
