"""Feed-forward networks, trained with the four equations of backpropagation.

A public name is imported on first use, so that `import deltaprop` and `deltaprop --help` load no numerical library.
To add one, list it twice below: for type checkers and editors, and in `_EXPORTS_BY_MODULE`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from deltaprop import layers as layers
    from deltaprop import plots as plots
    from deltaprop.analysis.diagnosis import diagnose as diagnose
    from deltaprop.analysis.diagnosis import layer_statistics as layer_statistics
    from deltaprop.analysis.finite_differences import finite_differences as finite_differences
    from deltaprop.analysis.gradient_check import check_gradients as check_gradients
    from deltaprop.analysis.paths import explain as explain
    from deltaprop.estimators.autoencoder import SparseAutoencoder as SparseAutoencoder
    from deltaprop.estimators.autoencoder import Transcoder as Transcoder
    from deltaprop.estimators.classifier import MLPClassifier as MLPClassifier
    from deltaprop.estimators.regressor import MLPRegressor as MLPRegressor
    from deltaprop.estimators.tabular import TabularClassifier as TabularClassifier
    from deltaprop.estimators.tabular import TabularRegressor as TabularRegressor
    from deltaprop.exchange.export import export as export
    from deltaprop.exchange.loading import load as load
    from deltaprop.exchange.pytorch import from_torch as from_torch
    from deltaprop.exchange.pytorch import to_torch as to_torch
    from deltaprop.exchange.scikit_learn import from_sklearn as from_sklearn
    from deltaprop.exchange.scikit_learn import to_sklearn as to_sklearn
    from deltaprop.files.activations import Activations as Activations
    from deltaprop.files.arrays import read_array as read_array
    from deltaprop.files.tables import read_table as read_table
    from deltaprop.files.tables.options import TableWarning as TableWarning
    from deltaprop.formulas.activations import ELU as ELU
    from deltaprop.formulas.activations import GELU as GELU
    from deltaprop.formulas.activations import SELU as SELU
    from deltaprop.formulas.activations import Activation as Activation
    from deltaprop.formulas.activations import Exp as Exp
    from deltaprop.formulas.activations import Identity as Identity
    from deltaprop.formulas.activations import LeakyReLU as LeakyReLU
    from deltaprop.formulas.activations import Mish as Mish
    from deltaprop.formulas.activations import ReLU as ReLU
    from deltaprop.formulas.activations import Sigmoid as Sigmoid
    from deltaprop.formulas.activations import SiLU as SiLU
    from deltaprop.formulas.activations import Sine as Sine
    from deltaprop.formulas.activations import Softmax as Softmax
    from deltaprop.formulas.activations import Softplus as Softplus
    from deltaprop.formulas.activations import Tanh as Tanh
    from deltaprop.formulas.activations import TanhGELU as TanhGELU
    from deltaprop.formulas.composite_costs import GaussianNLL as GaussianNLL
    from deltaprop.formulas.composite_costs import MaskedCost as MaskedCost
    from deltaprop.formulas.composite_costs import WeightedCost as WeightedCost
    from deltaprop.formulas.costs import Absolute as Absolute
    from deltaprop.formulas.costs import Cost as Cost
    from deltaprop.formulas.costs import CrossEntropy as CrossEntropy
    from deltaprop.formulas.costs import Huber as Huber
    from deltaprop.formulas.costs import Poisson as Poisson
    from deltaprop.formulas.costs import Quadratic as Quadratic
    from deltaprop.formulas.costs import Quantile as Quantile
    from deltaprop.formulas.math import Math as Math
    from deltaprop.formulas.math import Value as Value
    from deltaprop.formulas.optimizers import LBFGS as LBFGS
    from deltaprop.formulas.optimizers import SGD as SGD
    from deltaprop.formulas.optimizers import Adam as Adam
    from deltaprop.formulas.sparsity import KL as KL
    from deltaprop.formulas.sparsity import L1 as L1
    from deltaprop.formulas.sparsity import BatchTopK as BatchTopK
    from deltaprop.formulas.sparsity import JumpReLU as JumpReLU
    from deltaprop.formulas.sparsity import MatryoshkaBatchTopK as MatryoshkaBatchTopK
    from deltaprop.formulas.sparsity import TopK as TopK
    from deltaprop.language import ModelActivations as ModelActivations
    from deltaprop.reports.writer import write_report as write_report
    from deltaprop.training.callbacks import Checkpoint as Checkpoint
    from deltaprop.training.distributed import alone as alone
    from deltaprop.training.history import History as History
    from deltaprop.training.network import Network as Network
    from deltaprop.training.schedules import Cosine as Cosine
    from deltaprop.training.schedules import InverseScaling as InverseScaling
    from deltaprop.training.stopping import EarlyStopping as EarlyStopping
    from deltaprop.training.sweeps import fit_networks as fit_networks
    from deltaprop.training.trainer import DivergenceError as DivergenceError
else:  # Hidden from type checkers, which would take a module's `__getattr__` to mean that any name exists.
    _EXPORTS_BY_MODULE = {
        "analysis.gradient_check": ["check_gradients"],
        "analysis.paths": ["explain"],
        "estimators.autoencoder": ["SparseAutoencoder", "Transcoder"],
        "estimators.classifier": ["MLPClassifier"],
        "estimators.regressor": ["MLPRegressor"],
        "estimators.tabular": ["TabularClassifier", "TabularRegressor"],
        "exchange.export": ["export"],
        "exchange.loading": ["load"],
        "exchange.pytorch": ["from_torch", "to_torch"],
        "exchange.scikit_learn": ["from_sklearn", "to_sklearn"],
        "files.activations": ["Activations"],
        "files.arrays": ["read_array"],
        "files.tables": ["read_table"],
        "files.tables.options": ["TableWarning"],
        "formulas.activations": ["Activation", "Identity", "ReLU", "Sigmoid", "Softmax", "Tanh", "ELU", "GELU", "SELU",
                                 "Exp", "LeakyReLU", "Mish", "SiLU", "Sine", "Softplus", "TanhGELU"],
        "formulas.composite_costs": ["GaussianNLL", "MaskedCost", "WeightedCost"],
        "formulas.costs": ["Cost", "CrossEntropy", "Quadratic", "Absolute", "Huber", "Poisson", "Quantile"],
        "formulas.math": ["Math", "Value"],
        "formulas.optimizers": ["SGD", "Adam", "LBFGS"],
        "formulas.sparsity": ["KL", "L1", "TopK", "BatchTopK", "MatryoshkaBatchTopK", "JumpReLU"],
        "analysis.diagnosis": ["diagnose", "layer_statistics"],
        "analysis.finite_differences": ["finite_differences"],
        "language": ["ModelActivations"],
        "reports.writer": ["write_report"],
        "training.callbacks": ["Checkpoint"],
        "training.schedules": ["Cosine", "InverseScaling"],
        "training.stopping": ["EarlyStopping"],
        "training.sweeps": ["fit_networks"],
        "training.distributed": ["alone"],
        "training.history": ["History"],
        "training.trainer": ["DivergenceError"],
        "training.network": ["Network"],
    }  # fmt: skip
    _MODULE_BY_NAME = {name: module for module, names in _EXPORTS_BY_MODULE.items() for name in names}
    __all__ = sorted([*_MODULE_BY_NAME, "layers", "plots"])  # noqa: PLE0605

    def __getattr__(name: str) -> object:
        if name in ("layers", "plots"):
            return import_module(f"{__name__}.{name}")
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
