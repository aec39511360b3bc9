"""Estimators that take a raw table. docs/tables.md is their manual."""

from deltaprop.estimators.tabular.classifier import TabularClassifier
from deltaprop.estimators.tabular.regressor import TabularRegressor
from deltaprop.files.tables.options import TableWarning

type TabularModel = TabularClassifier | TabularRegressor

__all__ = ["TableWarning", "TabularClassifier", "TabularModel", "TabularRegressor"]
