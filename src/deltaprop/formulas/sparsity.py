"""The sparsity penalties and sparse activations of autoencoders, each with its derivative."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

from deltaprop.formulas.math import Math, Value
from deltaprop.validation import validate_field, validate_integer

_MIN_MEAN = 1e-7  # Keeps the logarithms finite where a sigmoid has rounded to 0 or 1.
_DEFAULT_WIDTH_DIVISORS = 16, 4


@dataclass(frozen=True)
class KL:
    """UFLDL's penalty on sigmoid latents: β Σ_j KL(ρ ‖ ρ̂_j), where ρ̂_j is latent j's mean over the batch.

    Args:
        target: ρ, the target mean activation.
        weight: β.

    Raises:
        ValueError: If `target` is not in (0, 1), or `weight` is negative.

    >>> KL(target=0.1, weight=3)
    KL(target=0.1, weight=3.0)
    """

    target: float = 0.05
    weight: float = 3.0

    def __post_init__(self) -> None:
        validate_field(self, "target", below=1, zero_allowed=False)
        validate_field(self, "weight")

    def compute_penalty(self, xp: Math, mean: Value) -> tuple[Value, Value]:
        """Compute the penalty.

        Args:
            xp: The namespace of primitives.
            mean: ρ̂.

        Returns:
            Each latent's term, and its derivative with respect to ρ̂.
        """
        rho, active, inactive = self.target, xp.maximum(mean, _MIN_MEAN), xp.maximum(1 - mean, _MIN_MEAN)
        term = rho * xp.log(rho / active) + (1 - rho) * xp.log((1 - rho) / inactive)
        return self.weight * term, self.weight * ((1 - rho) / inactive - rho / active)


class SparseActivation:
    """a = z where z exceeds a threshold θ, and exactly 0 elsewhere. Kernels process only the active latents."""

    k: int | None = None  # If set, only the k largest z per row are candidates.
    target_l0: float | None = None  # If set, training steers the mean number of active latents to it.
    is_batch_level: ClassVar[bool] = False  # Whether the top k · batch_size are selected over the batch, which sets θ.
    learns_thresholds: ClassVar[bool] = False
    auxk_floor: ClassVar[float] = 0.0  # What a dead latent's z must exceed to enter the AuxK loss.
    # Initially z ~ N(bias, gain²). The values keep few latents active, so that the reconstruction does not overshoot.
    initial_gain: ClassVar[float] = 1.0
    initial_bias: ClassVar[float] = 0.0
    initial_threshold: ClassVar[float] = 0.0

    def resolve_widths(self, latent_count: int) -> tuple[int, ...]:
        """List the prefixes of the code whose reconstruction errors are summed.

        Args:
            latent_count: The number of latents.

        Returns:
            Increasing numbers of leading latents. The last is `latent_count`.

        Raises:
            ValueError: If a width exceeds `latent_count`.
        """
        return (latent_count,)

    def compute_gradient_floor(self, xp: Math, theta: Value) -> Value:
        """Compute the bound below which z has no gradient.

        Args:
            xp: The namespace of primitives.
            theta: The thresholds.

        Returns:
            The value that z must exceed.
        """
        return theta

    def compute_penalty(self, xp: Math, a: Value) -> Value:
        """Compute the sparsity penalty.

        Args:
            xp: The namespace of primitives.
            a: The latents.

        Returns:
            Each latent's term of C.
        """
        return 0 * a

    def backward(self, xp: Math, gradient: Value, z: Value, theta: Value, scale: Value) -> tuple[Value, Value]:
        """Compute the vector-Jacobian product, including the penalty.

        Args:
            xp: The namespace of primitives.
            gradient: The reconstruction error's ∂C/∂a.
            z: Pre-activations.
            theta: The thresholds.
            scale: Multiplies the penalty.

        Returns:
            ∂C/∂z and ∂C/∂θ.
        """
        return xp.where(z > theta, gradient, 0), 0


@dataclass(frozen=True)
class L1(SparseActivation):
    """ReLU latents with the penalty λ Σ a (Bricken et al., 2023).

    Args:
        weight: λ.

    Raises:
        ValueError: If `weight` is negative.

    >>> L1(2).weight
    2.0
    """

    weight: float = 1.5
    initial_bias = -2.0
    auxk_floor = -math.inf  # A dead ReLU has no positive z.

    def __post_init__(self) -> None:
        validate_field(self, "weight")

    def compute_penalty(self, xp: Math, a: Value) -> Value:
        return self.weight * a

    def backward(self, xp: Math, gradient: Value, z: Value, theta: Value, scale: Value) -> tuple[Value, Value]:
        return super().backward(xp, gradient + scale * self.weight, z, theta, scale)


@dataclass(frozen=True)
class TopK(SparseActivation):
    """Each row keeps its k largest z, if they are positive (Gao et al., 2024).

    Args:
        k: The maximum number of active latents per row.

    Raises:
        ValueError: If `k` is not an integer >= 1.

    >>> TopK(32).k
    32
    """

    k: int = 32
    initial_gain = 0.3

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", validate_integer("k", self.k, 1))


@dataclass(frozen=True)
class BatchTopK(SparseActivation):
    """A batch keeps its k · batch_size largest z (Bussmann et al., 2024).

    In inference each row is encoded independently, with a moving average of the training batches' thresholds.

    Args:
        k: The mean number of active latents per row.

    Raises:
        ValueError: If `k` is not an integer >= 1.

    >>> BatchTopK(32).k
    32
    """

    k: int = 32
    initial_gain = 0.3
    is_batch_level = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", validate_integer("k", self.k, 1))


@dataclass(frozen=True)
class MatryoshkaBatchTopK(BatchTopK):
    """BatchTopK in which each prefix of the latents must reconstruct the row on its own (Bussmann et al., 2025).

    The loss is the sum of the prefixes' squared errors, so early latents learn general features and later ones
    refine them. Inference is the same as under `BatchTopK`.

    Args:
        k: The mean number of active latents per row, over all latents.
        widths: The increasing lengths of the prefixes. `n_latents` is always the last. By default the others are a
            16th and a quarter of it.

    Raises:
        ValueError: If `k` is not an integer >= 1, or `widths` is not a list of increasing integers >= 1.

    >>> MatryoshkaBatchTopK(32, widths=[256, 1024]).resolve_widths(4096)
    (256, 1024, 4096)
    """

    widths: Sequence[int] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.widths, Iterable) or isinstance(self.widths, str):
            raise ValueError(f"widths must be a list of increasing integers, not {self.widths!r}.")
        widths = tuple(validate_integer("Each of widths", width, 1) for width in self.widths)
        if any(first >= second for first, second in pairwise(widths)):
            raise ValueError(f"widths must be strictly increasing, not {list(widths)}.")
        object.__setattr__(self, "widths", widths)

    def resolve_widths(self, latent_count: int) -> tuple[int, ...]:
        widths = self.widths or [latent_count // divisor for divisor in _DEFAULT_WIDTH_DIVISORS]
        if widths[-1] > latent_count:
            raise ValueError(f"widths={list(widths)} must not exceed n_latents={latent_count}.")
        return tuple(sorted({*widths, latent_count} - {0}))


@dataclass(frozen=True)
class JumpReLU(SparseActivation):
    """A learned threshold per latent, with the L0 penalty λ Σ [a > 0] (Rajamanoharan et al., 2024).

    Args:
        weight: λ.
        bandwidth: The width of the rectangular kernel in the straight-through estimate of ∂C/∂θ.
        target_l0: If set, training adapts λ, starting from `weight`, and the common scale of the thresholds, until
            this many latents are active per row on average.

    Raises:
        ValueError: If `weight` is negative, or 0 with `target_l0`, or `bandwidth` or `target_l0` is not positive.

    >>> JumpReLU(weight=2).bandwidth
    1.0
    """

    weight: float = 1.0
    bandwidth: float = 1.0
    target_l0: float | None = None
    learns_thresholds = True
    initial_threshold = 2.0

    def __post_init__(self) -> None:
        validate_field(self, "weight", zero_allowed=self.target_l0 is None)
        validate_field(self, "bandwidth", zero_allowed=False)
        if self.target_l0 is not None:
            validate_field(self, "target_l0", zero_allowed=False)

    def compute_gradient_floor(self, xp: Math, theta: Value) -> Value:
        return theta - self.bandwidth / 2

    def compute_penalty(self, xp: Math, a: Value) -> Value:
        return xp.where(a > 0, self.weight, 0)

    def backward(self, xp: Math, gradient: Value, z: Value, theta: Value, scale: Value) -> tuple[Value, Value]:
        kernel = xp.where(xp.abs(z - theta) < self.bandwidth / 2, 1 / self.bandwidth, 0)
        return xp.where(z > theta, gradient, 0), -(theta * gradient + scale * self.weight) * kernel


SPARSITIES: dict[str, type[KL | SparseActivation]] = {
    cls.__name__: cls for cls in (KL, L1, TopK, BatchTopK, MatryoshkaBatchTopK, JumpReLU)
}
