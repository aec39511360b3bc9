import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning, NotFittedError

import deltaprop as dp
from tests.estimators.autoencoder.cases import (
    X,
    assert_same_weights,
    create_sae,
    for_each_sparse_activation,
    for_each_sparsity,
    sample_mixtures,
)


@pytest.mark.parametrize("sparsity", [dp.TopK(3), dp.BatchTopK(3), dp.L1(), dp.JumpReLU()], ids=str)
def test_defaults_recover_the_true_dictionary_despite_large_outliers(sparsity):
    x, directions = sample_mixtures(20_000, 48, 96, 3)
    x[::200] = 50 * directions[0] + x[::200]
    model = dp.SparseAutoencoder(192, sparsity, random_state=0).fit(x)
    assert np.mean((directions @ model.components_.T).max(axis=1) > 0.9) > 0.9


@for_each_sparse_activation
@pytest.mark.parametrize("scale", [2.0**-60, 2.0**60])
def test_training_is_invariant_to_the_data_scale(sparsity, scale):
    plain, scaled = create_sae(sparsity).fit(X), create_sae(sparsity).fit(X * scale)
    np.testing.assert_array_equal(scaled.components_, plain.components_)
    np.testing.assert_allclose(scaled.transform(X * scale).data, plain.transform(X).data * scale)


def test_lbfgs_drives_each_latents_mean_to_the_target_and_the_gradient_to_zero():
    x = (X - X.min()) / np.ptp(X)
    model = dp.SparseAutoencoder(
        5, dp.KL(0.2), decoder="sigmoid", weight_decay=1e-3, max_iter=5000, dtype="float64", random_state=0
    )
    gradient = model.fit(x).gradient(x)
    np.testing.assert_allclose(model.transform(x).mean(axis=0), 0.2, atol=0.005)
    assert max(abs(g).max() for g in gradient.grad_weights + gradient.grad_biases) < 1e-6
    assert model.history_.steps[-1] == model.n_iter_ < 5000


@pytest.mark.parametrize("sparsity", [dp.TopK(2), dp.BatchTopK(2), dp.JumpReLU(0.3), dp.L1(0.5)], ids=str)
def test_auxk_loss_reactivates_dead_latents_and_reduces_the_residual(sparsity):
    x, _ = sample_mixtures(4000, 24, 40)
    directions = np.random.default_rng(1).normal(size=(40, 24)) / 24**0.5
    encoder = directions * np.where(np.arange(40) < 12, 1, 1e-3)[:, None]
    bias = -0.2 * (np.arange(40) >= 12) * isinstance(sparsity, dp.L1)
    weights = encoder, bias, directions, np.zeros(24), np.full(40, 0.2 * isinstance(sparsity, dp.JumpReLU))
    without, revived = (
        dp.SparseAutoencoder.from_weights(sparsity, *weights, dead_after=after, load_balancing=0, warm_start=True)
        .fit(x)
        .evaluate(x)
        for after in (None, 1000)
    )
    assert revived.dead_fraction < without.dead_fraction / 2
    assert revived.explained_variance > without.explained_variance


def test_batch_top_k_keeps_about_k_latents_outside_training():
    assert create_sae(dp.BatchTopK(3), max_iter=30).fit(X).evaluate(X).l0 == pytest.approx(3, rel=0.05)


@for_each_sparsity
def test_result_does_not_depend_on_log_every_or_n_jobs(forced_workers, sparsity):
    options = {"dead_after": 120, "scale_inputs": True}
    assert_same_weights(*(create_sae(sparsity, log_every=n, n_jobs=n, **options).fit(X) for n in (1, 3)))


def test_log_has_every_nth_step_and_the_last_and_callbacks_can_stop():
    model = create_sae(log_every=10).fit(X)
    assert (model.history_.steps, model.history_.rows, model.n_iter_) == ([10, 20, 24], [500, 1000, 1200], 2)
    assert "dead_fraction" in repr(model.history_)
    assert create_sae(log_every=5, callbacks=[lambda m: len(m.history_) == 3]).fit(X).history_.steps == [5, 10, 15]


def test_logged_cost_is_the_mean_since_the_last_entry():
    model = create_sae(learning_rate=0.0, log_every=12, dtype="float64").fit(X)
    assert model.history_.cost == pytest.approx([model.gradient(X).cost] * 2)


def test_progress_goes_to_standard_error(capsys):
    create_sae(progress=True).fit(X)
    assert "step 24, 1,200 rows [################]" in capsys.readouterr().err


def test_max_rows_ends_an_endless_stream_and_takes_several_passes_over_an_array():
    def endless():
        while True:
            yield X

    for source in dp.Activations(endless(), buffer_bytes=100_000), X:
        assert create_sae(max_iter=None, max_rows=7777).fit(source).history_.rows[-1] == 7777


def test_max_rows_takes_no_more_batches_than_it_trains_on():
    batches = iter(100 * [X])
    create_sae(max_iter=None, max_rows=20 * len(X), batch_size=500).fit(batches)
    assert len(list(batches)) == 80


def test_a_stream_that_ends_early_is_reported():
    with pytest.warns(ConvergenceWarning, match="after 600 of max_rows=5,000"):
        create_sae(max_rows=5000).fit(iter([X]))
    with pytest.warns(ConvergenceWarning, match="1 of max_iter=2"):
        create_sae().fit(iter([X]))
    assert create_sae(max_iter=None).fit(iter([X])).history_.rows == [600]


@pytest.mark.parametrize(
    ("length", "message"), [({"max_iter": 3}, "1 of max_iter=3"), ({"max_rows": 900}, "after 600 of max_rows=900")]
)
def test_a_loader_around_an_iterator_gives_one_pass_and_a_warning(length, message):
    batches = iter([X])
    with pytest.warns(ConvergenceWarning, match=message):
        model = create_sae(**length).fit(type("Loader", (), {"__iter__": lambda _: batches})())
    assert (model.n_iter_, model.history_.rows) == (1, [600])


def test_equal_rows_are_not_scaled_up_by_the_rounding_of_their_mean():
    rows = np.full((300, 12), 0.1)
    found = create_sae().fit(rows).evaluate(rows)
    assert (found.explained_variance, found.l0) == (1, 0)


def test_invalid_rows_are_reported_and_leave_the_model_unchanged():
    bad, model = X.copy(), create_sae(warm_start=True)
    bad[431, 2] = np.nan
    with pytest.raises(ValueError, match="row 431"):
        model.fit(bad)
    with pytest.raises(NotFittedError):
        model.transform(X)
    model.fit(X)
    for rows, message in (bad, "row 431"), (X[:, :5], "5 features"), (X[:0], "no rows"), (X * 1e50, "too large"):
        with pytest.raises(ValueError, match=message):
            model.fit(rows)
    assert_same_weights(model.fit(X), create_sae(max_iter=4).fit(X))


def test_divergence_names_the_rate_and_leaves_finite_weights():
    model = create_sae(learning_rate=1e30)
    with pytest.raises(dp.DivergenceError, match=r"learning_rate=1e\+30"):
        model.fit(X)
    assert np.isfinite(model.encoder_).all()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"sparsity": dp.TopK(25)}, "n_latents=24"),
        ({"sparsity": "topk"}, "'sparsity' parameter"),
        ({"decoder": "sigmoid"}, "require KL"),
        ({"sparsity": dp.KL(), "solver": "lbfgs"}, "batch_size and max_rows must be None"),
        ({"sparsity": dp.KL(), "decoder": "sigmoid"}, "from 0 to 1"),
        ({"metadata": {"hook": object()}}, "saved as JSON"),
        ({"dtype": np.int32}, "float32 or float64"),
    ],
)
def test_invalid_parameters_are_rejected(parameters, message):
    with pytest.raises(ValueError, match=message):
        create_sae().set_params(**parameters).fit(X)
