"""Convert between PyTorch modules and deltaprop's models. PyTorch is imported by the first call."""

from collections.abc import Iterable
from typing import Any

from deltaprop.formulas.activations import Activation
from deltaprop.formulas.costs import Cost
from deltaprop.training.network import Network


def from_torch(
    module: Any,
    output: str | Activation | None = None,
    cost: str | Cost | None = None,
    *,
    example_inputs: Any = None,
    classes: Iterable[str | float] | None = None,
    seed: int | None = None,
    device: str = "cpu",
    n_jobs: int | None = None,
) -> Network:
    """Return a `Network` with the function, weights and dtype of a PyTorch module, which is not modified.

    Args:
        module: A `torch.nn.Module` that `torch.fx` can trace. If `forward` has several arguments, a row of the
            network's inputs is their flattened rows, concatenated in order. So are the tensors of a returned tuple.
        output: An activation to apply to the module's outputs, such as "softmax" for logits. It is not repeated if the
            module already ends with it. A module that ends with `log_softmax` requires "softmax".
        cost: As for `Network`.
        example_inputs: A tensor or a tuple of them, as arguments of `forward`. Only their shapes are used. By default,
            the shapes are inferred from the layers.
        classes: As for `Network`.
        seed: For shuffling and dropout.
        device: As for `Network`.
        n_jobs: As for `Network`.

    Raises:
        ValueError: If the module has no exact equivalent. The message names the operation and its submodule.
    """
    from deltaprop.exchange.pytorch.importer import import_module

    options = {"cost": cost, "classes": classes, "seed": seed, "device": device, "n_jobs": n_jobs}
    return import_module(module, output, example_inputs, options)


def to_torch(model: Any) -> Any:
    """Return a `torch.nn.Module` in evaluation mode, with copies of the weights.

    Args:
        model: A `Network` or a fitted MLP estimator gives an `nn.Sequential` that includes the input scaling and the
            output activation, and does not depend on deltaprop. A fitted `SparseAutoencoder` or `Transcoder` gives a
            module with `encode`, `decode`, `W_enc`, `W_dec` and `cfg`, as SAEBench expects.

    Raises:
        ValueError: For another model, or for a custom layer whose forward pass has no PyTorch equivalent.
    """
    from deltaprop.exchange.pytorch.exporter import export_model

    return export_model(model)
