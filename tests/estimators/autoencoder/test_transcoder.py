import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.metrics import r2_score
from sklearn.model_selection import cross_val_score

import deltaprop as dp

SPARSITIES = [dp.TopK(3), dp.BatchTopK(3), dp.MatryoshkaBatchTopK(3), dp.JumpReLU(target_l0=3), dp.L1(0.2)]


def create_data(row_count=1024):
    """Inputs and targets differ in width, mean and scale, so that a confused scaling shows."""
    random = np.random.default_rng(0)
    x = random.normal(size=(row_count, 6))
    y = np.maximum(x @ random.normal(size=(6, 8)) - 1, 0) @ random.normal(size=(8, 4)) + x @ random.normal(size=(6, 4))
    return (3 * x + 5).astype(np.float32), (0.1 * y - 2).astype(np.float32)


X, Y = create_data()


def create_model(sparsity=SPARSITIES[0], skip_connection=True, **options):
    defaults = {"batch_size": 64, "max_iter": 2, "random_state": 0, "device": "numpy"}
    return dp.Transcoder(24, sparsity, skip_connection, **defaults | options)


def assert_same_weights(first, second):
    for name in "encoder_", "encoder_bias_", "components_", "decoder_bias_", "skip_weights_":
        np.testing.assert_array_equal(getattr(first, name), getattr(second, name))


@pytest.mark.parametrize("skip_connection", [False, True])
@pytest.mark.parametrize("sparsity", SPARSITIES, ids=str)
def test_outputs_and_metrics_follow_from_the_raw_weights(sparsity, skip_connection):
    model = create_model(sparsity, skip_connection, dtype="float64").fit(X, Y)
    z = X @ model.encoder_.T + model.encoder_bias_
    latents = z * (z > model.threshold_)
    if isinstance(sparsity, dp.TopK):
        latents *= z >= np.sort(z)[:, [-sparsity.k]]
    decoded = latents @ model.components_ + model.decoder_bias_
    expected = decoded + X @ model.skip_weights_.T if skip_connection else decoded
    assert latents.any()
    assert (model.skip_weights_ is not None) == skip_connection
    np.testing.assert_allclose(model.transform(X).toarray(), latents, atol=1e-10)
    np.testing.assert_allclose(model.inverse_transform(latents), decoded, atol=1e-10)
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-10)
    np.testing.assert_allclose(np.linalg.norm(model.components_, axis=1), 1)
    result = model.evaluate(X, Y)
    assert result.mse == pytest.approx(np.mean((expected - Y) ** 2))
    assert 1 - result.fvu == pytest.approx(r2_score(Y.astype(float), expected, multioutput="variance_weighted"))
    assert (model.score(X, Y), result.l0) == (result.explained_variance, pytest.approx((latents > 0).sum(1).mean()))


def test_compiled_fit_learns_the_mapping_and_equals_the_numpy_backend():
    model = create_model(device="cpu", max_iter=1).fit(X, Y)
    np.testing.assert_allclose(model.predict(X), create_model(max_iter=1).fit(X, Y).predict(X), atol=1e-3)
    assert model.set_params(max_iter=20).fit(X[:768], Y[:768]).score(X[768:], Y[768:]) > 0.95
    assert model.history_.explained_variance[-1] > 0.95


def test_gradient_agrees_with_finite_differences():
    assert create_model(dtype="float64").fit(X, Y).check_gradients(X[:32], Y[:32]).passed


def test_model_survives_saving_pickling_and_cloning(tmp_path):
    model = create_model(metadata={"hook": "a", "target_hook": "b"}).fit(X, Y)
    model.set_params(skip_connection=False).save(tmp_path / "model.safetensors")
    for restored in dp.load(tmp_path / "model.safetensors", device="numpy"), pickle.loads(pickle.dumps(model)):
        assert (type(restored), restored.get_params()) == (dp.Transcoder, model.get_params())
        np.testing.assert_array_equal(restored.predict(X), model.predict(X))
    assert cross_val_score(clone(model), X, Y, cv=2).min() > 0.3


@pytest.mark.parametrize("is_stream", [False, True])
def test_resumed_checkpoint_equals_an_uninterrupted_fit(is_stream, tmp_path):
    class Loader:
        def __init__(self, rows):
            self.rows = rows

        def __iter__(self):
            return iter(np.split(self.rows, 8))

    data, path = (Loader(X), Loader(Y)) if is_stream else (X, Y), tmp_path / "checkpoint.safetensors"
    callbacks = [dp.Checkpoint(path, every=1), lambda model: len(model.history_.steps) == 4]
    assert create_model(log_every=5, callbacks=callbacks).fit(*data).history_.steps[-1] == 20
    resumed = dp.load(path, device="numpy").set_params(warm_start=True).fit(*data)
    assert_same_weights(resumed, create_model(log_every=5).fit(*data))


def test_paired_shards_train_as_the_arrays_do(tmp_path):
    for name, rows in ("x", X), ("y", Y):
        (tmp_path / name).mkdir()
        for i, shard in enumerate(np.split(rows, [100, 700])):
            np.save(tmp_path / name / f"{i}.npy", shard)
    expected = create_model().fit(X, Y)
    assert_same_weights(create_model().fit(tmp_path / "x", tmp_path / "y"), expected)
    assert_same_weights(create_model().fit(dp.Activations(tmp_path / "x"), Y), expected)
    paired = dp.Activations({"in": X, "out": Y}, target_key="out")
    np.testing.assert_array_equal(create_model().fit_transform(paired).toarray(), expected.transform(X).toarray())

    np.save(tmp_path / "y/2.npy", Y[700:-1])
    model = create_model()
    with pytest.raises(ValueError, match=r"x.2\.npy has 324 rows, but its targets, .*y.2\.npy, have 323"):
        model.fit(tmp_path / "x", tmp_path / "y")
    assert not hasattr(model, "history_")


def test_stopped_fit_on_iterators_leaves_the_other_pairs_to_the_next_fit():
    batches = iter(np.split(X, 8)), iter(np.split(Y, 8))
    model = create_model(max_iter=None, log_every=2, callbacks=[lambda _: True]).fit(*batches)
    assert model.history_.rows == [128]
    assert model.set_params(callbacks=None, warm_start=True).fit(*batches).history_.rows[-1] == len(X)
    assert model.score(X, Y) > 0.5


def test_imported_weights_keep_their_outputs_when_a_warm_start_fits_the_scaling():
    random = np.random.default_rng(1)
    weights = [random.normal(size=shape) for shape in [(24, 6), 24, (24, 4), 4]]
    options = {"skip_weights": random.normal(size=(4, 6)), "dtype": "float64", "device": "numpy"}
    model = dp.Transcoder.from_weights(dp.L1(), *weights, **options)
    expected = np.maximum(X @ weights[0].T + weights[1], 0) @ weights[2] + weights[3] + X @ options["skip_weights"].T
    np.testing.assert_allclose(model.predict(X), expected)
    np.testing.assert_allclose(model.set_params(learning_rate=0).partial_fit(X, Y).predict(X), expected)


@pytest.mark.parametrize(
    ("options", "targets", "message"),
    [
        ({"sparsity": dp.KL()}, Y, "Transcoder does not support sparsity=KL"),
        ({}, None, "requires y to be passed"),
        ({}, Y[:-1], "X has 1,024 rows, but its targets, y, have 1,023"),
        ({}, Y[:, 0], r"y has shape \(1024,\)"),
        ({}, np.where(np.arange(1024)[:, None] == 7, np.nan, Y), "y has NaN in row 7, column 0"),
        ({"warm_start": True}, np.full_like(Y, 1e30), "y has 1e\\+30 in column 0, which is too large"),
        ({"warm_start": True}, Y[:, :3], "y has width 3, but the model was fitted on targets of width 4"),
        ({"warm_start": True, "skip_connection": False}, Y, "its skip_connection and its scale_inputs"),
    ],
)
def test_invalid_fit_names_the_cause_and_keeps_the_model(options, targets, message):
    model = create_model().fit(X, Y)
    expected = model.predict(X)
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(X, targets)
    np.testing.assert_array_equal(model.predict(X), expected)


def test_outputs_can_keep_the_sequences_and_positions():
    model, sequences = create_model().fit(X, Y), X.reshape(64, 16, 6)
    latents = model.transform(sequences, keep_shape=True)
    np.testing.assert_array_equal(latents, model.transform(X).toarray().reshape(64, 16, 24))
    np.testing.assert_array_equal(
        model.inverse_transform(latents), model.inverse_transform(latents.reshape(-1, 24)).reshape(64, 16, 4)
    )
    masked = dp.Activations(iter(np.split(sequences, 4)), skip=2)
    expected = model.predict(X).reshape(64, 16, 4) * (np.arange(16) >= 2)[:, None]
    np.testing.assert_allclose(model.predict(masked, keep_shape=True), expected, atol=1e-6)
    with pytest.raises(ValueError, match=r"no common shape: the rows of Batch 0 have the shape \(64, 16\)"):
        model.transform([sequences, sequences[:, :3]], keep_shape=True)


def test_fit_records_where_the_rows_come_from():
    data = dp.Activations(X, targets=Y)
    data.metadata, data.activation_settings = {"hook": "a", "target_hook": "b"}, {"prepend_bos": False}
    model = create_model(metadata={"hook": "old", "notes": 1}).fit(data)
    assert (model.metadata, model.activation_settings_) == (data.metadata | {"notes": 1}, {"prepend_bos": False})
    autoencoder = dp.SparseAutoencoder(24, dp.TopK(3), max_iter=1, random_state=0, device="numpy")
    assert autoencoder.fit(data).metadata == {"hook": "a"}
    assert_same_weights(autoencoder, clone(autoencoder).fit(X))
