"""`SparseAutoencoder`: a sparse dictionary whose targets are its inputs."""

from typing import Any, Self

from numpy.typing import ArrayLike

from deltaprop.estimators.autoencoder.dictionary import SparseDictionary
from deltaprop.estimators.autoencoder.parameters import AutoencoderParameters
from deltaprop.formulas.sparsity import KL, SparseActivation


class SparseAutoencoder(SparseDictionary, AutoencoderParameters):
    """An autoencoder with one hidden layer of sparse latents.

    Args:
        n_latents: The dictionary size. By default 8 times the input width, or half of it under KL.
        sparsity: `TopK`, `BatchTopK`, `MatryoshkaBatchTopK`, `JumpReLU`, `L1` or `KL`.
        decoder: "linear", or under KL also "sigmoid", for data from 0 to 1.
        solver: "adam", or under KL also "lbfgs". "auto" selects L-BFGS for KL, unless `batch_size` or `max_rows` is
            set, or the data is a stream.
        batch_size: By default 1,024, or 1/64 of a smaller data set.
        max_iter: The epochs of one fit: by default 10, or unlimited with `max_rows`. Under L-BFGS, 400 iterations.
        max_rows: The total number of training rows over all fits. The learning rate decays to 0 at that count.
        learning_rate: Adam's peak learning rate. By default 0.1 / √width.
        warmup_steps: The steps over which the learning rate and the sparsity penalty rise linearly from 0.
        weight_decay: λ of the L2 penalty (λ / 2) Σ w².
        scale_inputs: Whether to train on (x - mean) / scale, with a scalar scale. "auto" does so except under KL.
        dead_after: The AuxK loss applies to latents that have been inactive for this many rows. None disables it.
        load_balancing: Under a sparsity with a `k`, training favors the selection of each latent whose firing rate is
            below this fraction of the mean, k / n_latents. The fraction decays with the square of the learning
            rate, and 0 disables it.
        tol: L-BFGS stops when no gradient entry exceeds this in magnitude.
        log_every: The steps between entries of `history_`.
        callbacks: Called with the model after each entry, and may return True to stop. `Checkpoint` is one.
        metadata: A JSON-serializable dict that is saved and exported. Exports read "model", "hook" and "context_size",
            which a fit on `ModelActivations` sets.
        warm_start: Whether `fit` resumes the previous fit, even an interrupted one.
        random_state: Seeds the initial weights and the shuffling.
        progress: Whether to show a progress bar on standard error. By default, only in a terminal.
        dtype: "float32" or "float64".
        device: "cpu", "cuda" or "numpy".
        n_jobs: The maximum thread count. By default, every available core.

    Attributes:
        activation_settings_: How the activations were collected, with SAELens's keys, such as "seqpos_slice".
            `fit` and `load` set it, and `export` writes it.

    Examples:
        >>> import numpy as np
        >>> import deltaprop as dp
        >>> x = np.random.default_rng(0).normal(size=(500, 6))
        >>> model = SparseAutoencoder(24, dp.TopK(3), random_state=0).fit(x)
        >>> model.transform(x).shape, model.evaluate(x).l0 <= 3
        ((500, 24), True)
    """

    _model_type = "sparse_autoencoder"

    @classmethod
    def from_weights(
        cls,
        sparsity: KL | SparseActivation,
        encoder: ArrayLike,
        encoder_bias: ArrayLike,
        components: ArrayLike,
        decoder_bias: ArrayLike,
        threshold: ArrayLike | None = None,
        **parameters: Any,
    ) -> Self:
        """Create a fitted model from existing weights.

        Args:
            sparsity: As in `SparseAutoencoder`.
            encoder: (latents, width).
            encoder_bias: (latents,).
            components: The decoder's weights, (latents, width).
            decoder_bias: (width,).
            threshold: Non-negative, (latents,). By default, zeros.
            **parameters: Other parameters of `SparseAutoencoder`.

        Returns:
            The model.

        Raises:
            ValueError: If a parameter is invalid, or an array is not finite or has the wrong shape.
        """
        arrays = encoder, encoder_bias, components, decoder_bias, threshold, None
        return cls(sparsity=sparsity, **parameters)._import_weights(*arrays)
