"""Model files and pickles."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.model_selection import KFold

import deltaprop as dp

SAVED = Path(__file__).parent / "saved"


def compute_outputs(model, table):
    return model.predict_proba(table) if hasattr(model, "classes_") else model.predict_interval(table)


@pytest.mark.parametrize("model_type", ["classifier", "regressor"])
def test_loaded_and_unpickled_models_equal_the_original(model_type, request, make_houses, tmp_path):
    model, table = request.getfixturevalue(model_type), make_houses(50, 1)[0]
    model.save(tmp_path / "model")
    for copy in dp.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(compute_outputs(copy, table), compute_outputs(model, table))
        assert_equal(*({name: value for name, value in vars(m).items() if name[0] != "_"} for m in (copy, model)))


def test_file_has_only_a_sample_of_a_large_target_and_gives_the_same_intervals(fit_regressor, tmp_path):
    x, noise = np.random.default_rng(0).normal(size=(2, 6000, 1))
    y = (x + noise)[:, 0]
    model = fit_regressor(x, y)
    model.save(tmp_path / "model")
    loaded = dp.load(tmp_path / "model")
    assert len(model.oof_rows_) == len(pickle.loads(pickle.dumps(model)).oof_rows_) == 6000
    assert len(set(loaded.oof_rows_)) == len(loaded.oof_rows_) == 5000
    assert_allclose(loaded.oof_targets_, y[loaded.oof_rows_], atol=1e-5)
    assert_array_equal(loaded.oof_predictions_, model.oof_predictions_[loaded.oof_rows_])
    assert_array_equal(loaded.predict_interval(x), model.predict_interval(x))
    assert loaded.summary_ == model.summary_


def test_metadata_is_kept_and_a_splitter_has_to_be_set_again(make_houses, fit_regressor, tmp_path):
    table, price = make_houses(60, 0)
    metadata = {"source": ["houses.csv", {"float": 1}]}
    fit_regressor(table, price, cv=KFold(2), metadata=metadata).save(tmp_path / "model")
    loaded = dp.load(tmp_path / "model")
    assert loaded.metadata == metadata
    with pytest.raises(ValueError, match="splitter, which was not saved"):
        loaded.fit(table, price)


@pytest.mark.parametrize("model_type", ["classifier", "regressor"])
def test_version_1_file_still_predicts_the_same(model_type):
    expected = json.loads((SAVED / f"{model_type}-1.json").read_text())
    model = dp.load(SAVED / f"{model_type}-1.safetensors")
    assert_allclose(compute_outputs(model, pd.DataFrame(expected["table"])), expected["outputs"], rtol=1e-4, atol=1e-5)


def test_arrays_need_no_frame_library(run_python):
    script = """
        import sys
        class FrameLibraryBlocker:
            def find_spec(name, *arguments):
                if name in ("pandas", "polars"):
                    raise ModuleNotFoundError(name)
        sys.meta_path.insert(0, FrameLibraryBlocker)
        import deltaprop as dp
        print(dp.TabularClassifier(preset="fast").fit([["a"], ["b"]] * 9, [0, 1] * 9).predict([["b"]]))
    """
    assert run_python(script) == "[1]\n"
