"""The options of a fit that define its objective and its optimizer steps."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from deltaprop.formulas.optimizers import LBFGS, Optimizer
from deltaprop.layers.updates import ParameterGroup
from deltaprop.training.distributed import SINGLE_PROCESS, ProcessGroup
from deltaprop.training.samples import Samples
from deltaprop.validation import validate_field


class BatchPenalty(NamedTuple):
    """Weight decay by scikit-learn's convention: λ is `alpha` over each batch's expected total sample weight.

    `history.objective` then records scikit-learn's loss.

    Attributes:
        alpha: The strength of the penalty.
        cost_scale: Multiplies the cost in the reported loss, but not in the gradient.
        max_cost_term: Clips each output's term in the reported loss, but not in the gradient.
        mean_weight: The mean sample weight of the rows that batches are drawn from, if those are not the rows of this
            call: a training split, or all `partial_fit` calls so far. It normalises both the cost and the penalty.
    """

    alpha: float
    cost_scale: float = 1.0
    max_cost_term: float = math.inf
    mean_weight: float | None = None

    def compute_full_batch_decay(self, samples: Samples) -> float:
        """Return λ for one batch of all `samples`."""
        return self.alpha / samples.weight_scale / samples.total_weight


@dataclass(frozen=True)
class TrainingConfig:
    """`Network.fit` documents the options up to `clip_norm`.

    Attributes:
        parameter_groups: Learning-rate factors and L1 penalties for individual parameters.
        schedules_regularization: Whether steps scale dropout and the sparsity penalty by `Chunk.factors`.
        group: The ranks that share each batch. The caller has entered it.
    """

    optimizer: Optimizer | LBFGS
    weight_decay: float | BatchPenalty = 0.0
    decoupled_weight_decay: float = 0.0
    dropout: float = 0.0
    clip_norm: float | None = None
    parameter_groups: tuple[ParameterGroup, ...] = ()
    schedules_regularization: bool = False
    group: ProcessGroup = SINGLE_PROCESS

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer | LBFGS):
            raise ValueError(f"optimizer must be one such as SGD(0.1), Adam() or LBFGS(), not {self.optimizer!r}.")
        if not isinstance(self.weight_decay, BatchPenalty):
            validate_field(self, "weight_decay")
        validate_field(self, "decoupled_weight_decay")
        validate_field(self, "dropout", below=1)
        if self.clip_norm is not None:
            validate_field(self, "clip_norm", zero_allowed=False)
