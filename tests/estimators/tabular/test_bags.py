"""Free text and sparse matrices."""

import re
import uuid

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import deltaprop as dp
from deltaprop.estimators.tabular.bags import fit_bag_table, is_free_text
from deltaprop.estimators.tabular.ngrams import FIRST_CHARACTER_HASH, count_ngrams


def make_reviews(row_count, seed):
    """Return texts of 12 words from Zipf's law. A third of the words is typical of the row's class, of three."""
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnop"), (600, 6))
    words, rng = np.array(list(map("".join, letters))), np.random.default_rng([1, seed])
    labels, frequencies = rng.integers(3, size=row_count), 1 / np.arange(5, 205)
    ranks = rng.choice(200, (row_count, 12), p=frequencies / frequencies.sum())
    topics = np.where(rng.random(ranks.shape) < 0.35, labels[:, None], rng.integers(3, size=ranks.shape))
    return pd.DataFrame({"review": list(map(" ".join, words[3 * ranks + topics]))}), labels


@pytest.fixture(scope="module")
def text_model():
    return dp.TabularClassifier(preset="fast", random_state=0).fit(*make_reviews(1200, 0))


def test_text_is_detected_and_about_as_accurate_as_tf_idf_with_logistic_regression(text_model):
    (table, labels), (test_table, test_labels) = make_reviews(1200, 0), make_reviews(2000, 1)
    peer = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(table.review, labels)
    score = text_model.score(test_table, test_labels)
    assert text_model.columns_ == {"review": "text"}
    assert score > peer.score(test_table.review, test_labels) - 0.025
    assert text_model.oof_score_ == pytest.approx(score, abs=0.05)


def test_saved_text_model_predicts_the_same_and_stores_no_word(text_model, tmp_path):
    text_model.save(path := tmp_path / "model.safetensors")
    table, _ = make_reviews(20, 1)
    assert_array_equal(dp.load(path).predict_proba(table), text_model.predict_proba(table))
    assert not any(word.encode() in path.read_bytes() for word in table.review[0].split())


def test_missing_and_unknown_texts_get_about_the_class_frequencies(text_model):
    assert_allclose(text_model.predict_proba({"review": [None, "", "zzz ☃ 猫"]}), 1 / 3, atol=0.15)


def test_short_texts_are_used_if_declared(fit_regressor):
    table = pd.DataFrame({"code": [f"{'north' if row % 2 else 'south'}-{row}" for row in range(200)]})
    model = fit_regressor(table, np.arange(200) % 2, text=["code"])
    assert model.columns_ == {"code": "text"}
    assert_allclose(model.predict({"code": ["NORTH-999", "south-777"]}), [1, 0], atol=0.25)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": ["reviews"]}, "text is invalid: X has no column 'reviews'"),
        ({"text": [0], "categorical": ["review"]}, "'review' is in both categorical and text"),
    ],
)
def test_invalid_text_parameter_raises(fit_regressor, options, message):
    with pytest.raises(ValueError, match=message):
        fit_regressor(*make_reviews(30, 0), **options)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([f"room {row} was clean" for row in range(100)], True),
        ([f"部屋{row}は清潔" for row in range(100)], True),
        ([f"the {row % 30} th street" for row in range(100)], False),
        ([str(uuid.UUID(int=row)) for row in range(100)], False),
    ],
)
def test_free_text_has_several_words_and_rarely_repeats(texts, expected):
    distinct, codes = np.unique(texts, return_inverse=True)
    assert is_free_text(distinct.tolist(), codes) == expected


@settings(max_examples=30)
@given(st.lists(st.text("abAé!猫 \n", max_size=12), min_size=1, max_size=5))
def test_counts_are_those_of_count_vectorizer_up_to_the_order_of_columns(texts):
    padded = [f" {' '.join(re.findall(r'[abé]+|[!猫]', text.lower()))} " for text in [*texts, "ab ab"]]
    words = CountVectorizer(token_pattern=r"\S+", ngram_range=(1, 2)).fit_transform(padded)
    characters = CountVectorizer(analyzer="char", ngram_range=(4, 4)).fit_transform(padded)
    counts = count_ngrams([*texts, "ab ab"])
    for is_word, expected in (True, words), (False, characters):
        actual = counts[:, [index for index in set(counts.indices) if (index < FIRST_CHARACTER_HASH) == is_word]]
        assert sorted(actual.toarray().T.tolist()) == sorted(expected.toarray().T.tolist())


def test_bag_inputs_of_training_rows_do_not_predict_an_independent_target():
    rng = np.random.default_rng(0)
    vectors = sparse.random_array((500, 3000), density=0.01, format="csr", dtype=np.float32, rng=rng)
    targets = rng.normal(size=(500, 1))
    _, row_inputs = fit_bag_table(vectors, targets, np.ones(500), np.arange(500) % 4, np.inf)
    assert row_inputs[:, 0] @ targets[:, 0] < 0.05 * 500  # In-sample predictions would give about 500.


def test_bag_table_keeps_a_weak_signal():
    rng = np.random.default_rng(0)
    # Most of a row's norm is in rare entries, which overfit, and only the 20 common ones have an effect.
    common, rare = (
        sparse.random_array((6000, size), density=count / size, rng=rng) for size, count in ((20, 2), (3000, 8))
    )
    vectors = sparse.hstack([0.15 * common, 0.6 * rare], format="csr", dtype=np.float32)
    signal = common @ np.resize([0.3, -0.3], 20)
    targets = (signal + rng.normal(size=6000)).astype(np.float32)[:3000, None]
    table, _ = fit_bag_table(vectors[:3000], targets - targets.mean(), np.ones(3000), np.arange(3000) % 4, np.inf)
    predictions = (vectors[3000:] @ table)[:, 0]
    assert np.mean(np.square(predictions - signal[3000:])) < 0.97 * np.mean(np.square(signal[3000:]))


def test_narrow_sparse_matrix_gives_the_model_of_the_dense_array(fit_regressor):
    x = sparse.random_array((200, 6), density=0.4, rng=0)
    sparse_model, dense_model = fit_regressor(x, x.sum(axis=1)), fit_regressor(x.toarray(), x.sum(axis=1))
    assert_array_equal(sparse_model.predict(x.toarray()), dense_model.predict(sparse.dok_matrix(x)))


def test_wide_sparse_matrix_has_linear_rare_columns_and_nonlinear_dense_ones(fit_regressor, tmp_path):
    rng = np.random.default_rng(0)
    prices, indicators = rng.normal(0, 1000, (3000, 1)), sparse.random_array((3000, 300), density=0.02, rng=rng) > 0
    x = sparse.hstack([indicators, prices, sparse.csr_array((3000, 110_000))], format="csr")
    y = indicators @ rng.normal(0, 0.3, 300) + np.abs(prices[:, 0]) / 1000
    fit_regressor(x[:2500], y[:2500]).save(tmp_path / "model.safetensors")
    model = dp.load(tmp_path / "model.safetensors")
    assert (model.columns_, model.n_features_in_) == ({"x300": "number", "sparse": "sparse"}, 110_301)
    assert model.score(x[2500:], y[2500:]) > 0.85
    assert_array_equal(model.predict(x[:2].toarray()), model.predict(x[:2]))
    with pytest.raises(ValueError, match="X has 500 features"):
        model.predict(x[:2, :500])
