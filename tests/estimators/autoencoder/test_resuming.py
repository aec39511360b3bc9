import pickle
from pathlib import Path

import numpy as np
import pytest

import deltaprop as dp
from deltaprop.training.descent import StepRunner
from tests.estimators.autoencoder.cases import X, assert_same_weights, create_sae, for_each_sparsity


@pytest.fixture
def shards(tmp_path):
    for index, rows in enumerate(np.split(X.astype(np.float16), [100, 130, 400])):
        np.save(tmp_path / f"{index}.npy", rows)
    return dp.Activations(tmp_path, pattern="*.npy", buffer_bytes=5000)


@for_each_sparsity
def test_fit_resumed_from_files_and_pickles_equals_uninterrupted_fit(tmp_path, sparsity):
    options = {"dead_after": 200, "scale_inputs": True, "max_rows": 2222, "metadata": {"model": "é"}}
    create_sae(sparsity, max_iter=1, warm_start=True, **options).fit(X).save(tmp_path / "model")
    model = pickle.loads(pickle.dumps(dp.load(tmp_path / "model").partial_fit(X)))
    assert_same_weights(model.set_params(max_iter=2).fit(X), create_sae(sparsity, max_iter=4, **options).fit(X))
    assert model.metadata == {"model": "é"}
    with pytest.raises(ValueError, match="raise max_rows"):
        model.fit(X)


@pytest.mark.parametrize("entries", [1, 2, 3, 5])
def test_a_checkpoint_in_the_middle_of_a_pass_over_files_resumes_exactly(tmp_path, shards, entries):
    callbacks = [dp.Checkpoint(tmp_path / "checkpoint"), lambda model: len(model.history_) == entries]
    create_sae(max_iter=3, log_every=4, callbacks=callbacks).fit(shards)
    resumed = dp.load(tmp_path / "checkpoint").set_params(warm_start=True).fit(shards)
    uninterrupted = create_sae(max_iter=3, log_every=4).fit(shards)
    assert_same_weights(resumed, uninterrupted)
    assert resumed.history_ == uninterrupted.history_


def test_repeatable_stream_truncated_by_max_rows_resumes_exactly():
    loader = type("Loader", (), {"__iter__": lambda _: iter(np.split(X, 6))})()
    stopped = create_sae(max_rows=450, log_every=4, callbacks=[lambda _: True]).fit(loader)
    assert stopped.history_.rows == [200]
    assert_same_weights(
        stopped.set_params(warm_start=True, callbacks=None).fit(loader), create_sae(max_rows=450).fit(loader)
    )


def test_ctrl_c_in_a_step_leaves_a_model_that_resumes_exactly(monkeypatch, shards):
    model, run_steps = create_sae(log_every=3), StepRunner.run_steps

    def interrupted(self, engine, state, chunk):
        report = run_steps(self, engine, state, chunk)
        if state.steps > 16:
            raise KeyboardInterrupt
        return report

    with monkeypatch.context() as patch:
        patch.setattr(StepRunner, "run_steps", interrupted)
        with pytest.raises(KeyboardInterrupt):
            model.fit(shards)
    assert model.transform(X).nnz
    assert_same_weights(model.set_params(warm_start=True).fit(shards), create_sae().fit(shards))


def test_warm_start_applies_a_new_rate_or_k_and_rejects_a_new_shape():
    model = create_sae(warm_start=True).fit(X)
    before = model.components_
    np.testing.assert_allclose(
        model.set_params(learning_rate=0.0, sparsity=dp.TopK(1)).fit(X).components_, before, atol=1e-6
    )
    assert model.evaluate(X).l0 == pytest.approx(1, abs=0.01)
    for change in {"n_latents": 30}, {"n_latents": 24, "sparsity": dp.L1()}:
        with pytest.raises(ValueError, match="24 latents, TopK"):
            model.set_params(**change).fit(X)


@pytest.mark.parametrize("kind", ["KL", "L1", "TopK", "BatchTopK", "JumpReLU"])
def test_models_saved_by_earlier_versions_open_completely(kind):
    directory = Path(__file__).with_name("saved")
    model, expected = dp.load(directory / f"{kind}-1.safetensors"), np.load(directory / "reconstructions-1.npz")
    np.testing.assert_allclose(model.inverse_transform(model.transform(expected["x"])), expected[kind], rtol=1e-5)
    assert (type(model.sparsity).__name__, model.metadata, model.history_.steps) == (kind, {"hook": "h"}, [24])
    assert model.set_params(warm_start=True).fit(X).history_.steps == [24, 48]


def test_custom_sparsity_type_is_rejected_before_training():
    class Mine(dp.TopK):
        pass

    with pytest.raises(ValueError, match="Mine could not be loaded"):
        create_sae(Mine(3)).fit(X)


def test_unknown_stored_sparsity_type_is_named_in_the_error():
    config, arrays = create_sae().fit(X).state()
    with pytest.raises(ValueError, match="'Gated'.*Upgrade"):
        dp.SparseAutoencoder.from_state(config | {"sparsity": {"type": "Gated"}}, arrays)
