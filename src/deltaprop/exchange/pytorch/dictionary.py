"""An autoencoder or a transcoder as a `torch.nn.Module`, with the interface that SAEBench expects of a custom SAE."""

import re
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import nn

from deltaprop.estimators.autoencoder import SparseDictionary
from deltaprop.formulas.activations import Sigmoid
from deltaprop.formulas.sparsity import TopK


@dataclass
class DictionaryConfig:
    """The attributes that SAEBench reads from `cfg`."""

    architecture: str
    d_in: int
    d_sae: int
    d_out: int
    dtype: str
    model_name: str | None
    hook_name: str | None
    hook_name_out: str | None
    hook_layer: int | None
    context_size: int | None
    hook_head_index: int | None
    prepend_bos: bool
    seqpos_slice: tuple[int | None, ...]
    training_tokens: int
    device: str = "cpu"
    apply_b_dec_to_input: bool = False
    normalize_activations: str = "none"
    activation_fn_str: str = ""
    dataset_path: str = ""
    dataset_trust_remote_code: bool = False
    neuronpedia_id: str | None = None
    model_from_pretrained_kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_model(cls, model: SparseDictionary) -> "DictionaryConfig":
        net, entries = model._net, model.activation_settings_ | (model.metadata or {})
        layer = re.search(r"(?:^|\.)(\d+)(?:\.|$)", str(entries.get("hook")))
        return cls(
            architecture=type(net.sparsity).__name__.lower(),
            d_in=net.sizes[0],
            d_sae=net.sizes[1],
            d_out=net.sizes[2],
            dtype=net.dtype.name,
            model_name=entries.get("model"),
            hook_name=entries.get("hook"),
            hook_name_out=entries.get("target_hook"),
            hook_layer=int(layer[1]) if layer else None,
            context_size=entries.get("context_size"),
            hook_head_index=entries.get("hook_head_index"),
            prepend_bos=entries.get("prepend_bos", True),
            seqpos_slice=tuple(entries.get("seqpos_slice") or [None]),
            training_tokens=model._cursor.rows,
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


class DictionaryModule(nn.Module):  # type: ignore[misc]
    """forward(x) = decode(encode(x)) + x @ W_skip.T, for raw inputs with any leading axes.

    Attributes:
        W_enc: (width, latents).
        b_enc: (latents,).
        threshold: (latents,), a buffer.
        W_dec: (latents, output width).
        b_dec: (output width,).
        W_skip: (output width, width), or None.
    """

    def __init__(self, model: SparseDictionary) -> None:
        super().__init__()
        net = model._net
        weights = {
            "W_enc": model.encoder_.T,
            "b_enc": model.encoder_bias_,
            "W_dec": model.components_,
            "b_dec": model.decoder_bias_,
            "W_skip": model.skip_weights_,
        }
        for name, array in weights.items():
            self.register_parameter(name, None if array is None else nn.Parameter(torch.tensor(array).contiguous()))
        self.register_buffer("threshold", torch.tensor(model.threshold_))
        self.k = net.sparsity.k if isinstance(net.sparsity, TopK) else None
        self.has_sigmoid_latents, self.has_sigmoid_outputs = (isinstance(sigma, Sigmoid) for sigma in net.activations)
        self.cfg = DictionaryConfig.from_model(model)

    @property
    def dtype(self) -> Any:
        return self.W_enc.dtype

    @property
    def device(self) -> Any:
        return self.W_enc.device

    def encode(self, x: Any) -> Any:
        """Return the dense latents."""
        z = x.to(self.dtype) @ self.W_enc + self.b_enc
        if self.has_sigmoid_latents:
            return z.sigmoid()
        latents = z * (z > self.threshold)  # Unlike `where`, a product keeps NaN.
        if self.k is None:
            return latents
        values, indices = latents.topk(self.k)
        return torch.zeros_like(latents).scatter(-1, indices, values)

    def decode(self, latents: Any) -> Any:
        """Return the outputs without the skip connection's term."""
        outputs = latents.to(self.dtype) @ self.W_dec + self.b_dec
        return outputs.sigmoid() if self.has_sigmoid_outputs else outputs

    def forward(self, x: Any) -> Any:
        outputs = self.decode(self.encode(x))
        return outputs if self.W_skip is None else outputs + x.to(self.dtype) @ self.W_skip.T
