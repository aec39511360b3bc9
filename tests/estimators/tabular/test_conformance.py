"""scikit-learn's own checks and tools."""

import numpy as np
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.utils import estimator_checks

import deltaprop as dp

pytestmark = pytest.mark.filterwarnings("ignore::deltaprop.estimators.tabular.TableWarning")
MODELS = [dp.TabularClassifier(preset="fast"), dp.TabularRegressor(preset="fast")]


@estimator_checks.parametrize_with_checks(
    MODELS,
    expected_failed_checks=lambda model: {
        f"check_sample_weight_equivalence_on_{layout}_data": "Folds and batches are drawn without regard to weights."
        for layout in ("dense", "sparse")
    },
)
def test_passes_scikit_learns_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_passes_parameter_validation_check(model):
    estimator_checks.check_param_validation(type(model).__name__, model)


def test_cross_validation_takes_a_raw_table(make_houses):
    scores = cross_val_score(dp.TabularRegressor(preset="fast", random_state=0), *make_houses(600, 0), cv=2)
    assert np.all(scores > 0.8)
