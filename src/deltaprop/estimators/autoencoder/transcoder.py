"""`Transcoder`: a sparse dictionary that predicts other rows than its inputs."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from deltaprop.backends.ops import Array
from deltaprop.estimators.autoencoder.dictionary import SparseDictionary
from deltaprop.estimators.autoencoder.parameters import TranscoderParameters
from deltaprop.estimators.autoencoder.validation import validate_finite_output
from deltaprop.estimators.autoencoder.weights import DataScaling
from deltaprop.formulas.sparsity import SparseActivation


class Transcoder(SparseDictionary, TranscoderParameters):
    """Predicts targets from inputs through one layer of sparse latents (Dunefsky et al., 2024).

    ŷ = latents @ `components_` + `decoder_bias_` + x @ `skip_weights_`.T, where only a skip transcoder (Paulo et al.,
    2025) has the last term. The targets may have any width.

    The keyword parameters are those of `SparseAutoencoder`, except `decoder`, `solver` and `tol`. `scale_inputs` also
    applies to the targets, and exports also read "target_hook" from `metadata`.

    Args:
        n_latents: The dictionary size. By default 8 times the input width.
        sparsity: `TopK`, `BatchTopK`, `MatryoshkaBatchTopK`, `JumpReLU` or `L1`.
        skip_connection: Whether to add a learned linear map of the inputs to the outputs.

    Examples:
        >>> import deltaprop as dp
        >>> x = np.random.default_rng(0).normal(size=(500, 6))
        >>> model = Transcoder(24, dp.TopK(3), skip_connection=True, random_state=0).fit(x, np.tanh(x[:, :4]))
        >>> model.transform(x).shape, model.predict(x).shape, model.skip_weights_.shape
        ((500, 24), (500, 4), (4, 6))
    """

    _model_type = "transcoder"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required, tags.target_tags.multi_output, tags.target_tags.single_output = True, True, False
        return tags

    def predict(self, X: Any, *, keep_shape: bool = False) -> Array:
        """Predict the targets.

        Args:
            X: Inputs, in any format that `fit` accepts.
            keep_shape: As for `transform`.

        Returns:
            The outputs, (rows, output width), including the skip connection's term.

        Raises:
            ValueError: If `X` is invalid or the model is not fitted.
        """
        data, engine = self._validate_inputs(X), self._get_engine()
        rows = np.concatenate([engine.predict(self._parameters, samples) for samples in self._iter_blocks(data)])
        DataScaling.from_model(self._model).outputs.unscale_rows(rows)
        validate_finite_output("predictions", rows)
        return data.restore_shape(rows) if keep_shape else rows

    @classmethod
    def from_weights(
        cls,
        sparsity: SparseActivation,
        encoder: ArrayLike,
        encoder_bias: ArrayLike,
        components: ArrayLike,
        decoder_bias: ArrayLike,
        threshold: ArrayLike | None = None,
        skip_weights: ArrayLike | None = None,
        **parameters: Any,
    ) -> Self:
        """Create a fitted model from existing weights.

        Args:
            sparsity: As in `Transcoder`.
            encoder: (latents, width).
            encoder_bias: (latents,).
            components: The decoder's weights, (latents, output width).
            decoder_bias: (output width,).
            threshold: Non-negative, (latents,). By default, zeros.
            skip_weights: (output width, width). By default, there is no skip connection.
            **parameters: Other parameters of `Transcoder`.

        Returns:
            The model.

        Raises:
            ValueError: If a parameter is invalid, or an array is not finite or has the wrong shape.
        """
        model = cls(sparsity=sparsity, skip_connection=skip_weights is not None, **parameters)
        return model._import_weights(encoder, encoder_bias, components, decoder_bias, threshold, skip_weights)
