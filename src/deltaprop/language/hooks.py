"""Read and replace the outputs of a language model's modules. All arguments and results are NumPy arrays."""

import difflib
import math
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from deltaprop.backends.ops import Array
from deltaprop.files.tensors import convert_to_array, upcast_bfloat16

type ForwardHook = Callable[[Any, Any, Any, Any], Any]  # (module, args, kwargs, output) -> a new output, or None.

_PROBE_TOKENS = np.zeros((2, 3), np.int64)
_SUGGESTION_COUNT = 4


class _StopForward(Exception):
    """Raised by a hook to skip the rest of a forward pass."""


class HookedModel:
    """A causal language model and its tokenizer. A hook is the path of a module, and denotes its output.

    Each call runs in evaluation mode, and leaves the module's mode and hooks as they were.
    """

    def __init__(self, model: Any, tokenizer: Any, device: str | None) -> None:
        if not isinstance(model, torch.nn.Module):
            model = _load_model(str(model), device or "cpu")
        elif device is not None:
            raise ValueError(f"device={device!r} applies to a model name. Move a loaded model with its to method.")
        if not hasattr(model, "get_input_embeddings"):
            raise ValueError(f"model must be a Hugging Face causal language model, not a {type(model).__name__}.")
        self.module, self.name, self._modules = model, model.name_or_path, dict(model.named_modules())
        if tokenizer is None and not self.name:
            raise ValueError("model was not loaded by name, so its tokenizer is unknown. Pass tokenizer.")
        self.tokenizer = tokenizer
        if not callable(tokenizer):
            self.tokenizer = AutoTokenizer.from_pretrained(tokenizer or self.name, trust_remote_code=False)
        self.vocabulary_size: int = len(model.get_input_embeddings().weight)
        self.max_context_size = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf

    def resolve_hook(self, hook: str) -> str:
        """Return the full path of `hook`, which may be relative to the base model, as in sparsify."""
        for path in hook, f"{self.module.base_model_prefix}.{hook}":
            if path and path in self._modules:
                return path
        paths = [path for path, module in self._modules.items() if path and not isinstance(module, torch.nn.ModuleList)]
        nearest = ", ".join(difflib.get_close_matches(str(hook), paths, _SUGGESTION_COUNT, cutoff=0))
        hint = " TransformerLens's names are not module paths." * ("hook_" in str(hook))
        raise ValueError(f"The model has no module {hook!r}.{hint} The nearest module names are {nearest}.")

    def find_input_hook(self, hook: str) -> str:
        """Return the outermost module whose output is the input of `hook`."""
        outputs: dict[str, Any] = {}
        paths: list[str] = []

        def record_call(path: str, _module: Any, args: Any, kwargs: Any, output: Any) -> None:
            if path == hook:
                tensor = _get_hidden_states(kwargs.get("hidden_states", args))
                paths.extend(other for other, value in outputs.items() if value is tensor and tensor is not None)
                raise _StopForward
            if not path.startswith(f"{hook}."):
                outputs[path] = _get_hidden_states(output)

        self._run_forward(_PROBE_TOKENS, {path: partial(record_call, path) for path in self._modules})
        if not paths:
            raise ValueError(f"The input of {hook} is not the output of a module. Set hook to an earlier module.")
        return paths[-1]

    def probe_hooks(self, hooks: Collection[str]) -> dict[str, int]:
        """Return the bytes per token of each hook, in the order in which the model computes them."""
        return {hook: outputs[0, 0].nbytes for hook, outputs in self.read_outputs(_PROBE_TOKENS, hooks).items()}

    def read_outputs(self, tokens: Array, hooks: Collection[str]) -> dict[str, Array]:
        """Return each hook's (sequences, positions, width). The forward pass stops after the last of `hooks`."""
        outputs: dict[str, Array] = {}

        def record_output(hook: str, _module: Any, _args: Any, _kwargs: Any, output: Any) -> None:
            outputs.setdefault(hook, _copy_output(hook, output, tokens.shape))
            if len(outputs) == len(hooks):
                raise _StopForward

        self._run_forward(tokens, {hook: partial(record_output, hook) for hook in hooks})
        if missing := [hook for hook in hooks if hook not in outputs]:
            children = [path for path in self._modules if path.rpartition(".")[0] == missing[0]][:_SUGGESTION_COUNT]
            hint = f" Its children include {', '.join(children)}." * bool(children)
            raise ValueError(f"The model never calls {missing[0]}, so that module has no output.{hint}")
        return outputs

    def compute_losses(self, tokens: Array, mask: Array, hook: str, replacements: Iterable[Array]) -> list[Array]:
        """Run the model unchanged, and then with `hook`'s output at `mask` set to each of `replacements`.

        Returns:
            For each run, (2, sequences, positions): the cross-entropy of the next token, which is meaningless at the
            last position, and KL(unchanged ‖ this run).
        """
        if self.module.get_output_embeddings() is None:
            raise ValueError(
                f"The spliced loss needs logits, but {type(self.module).__name__} has no language-model head. "
                "Load it with AutoModelForCausalLM, or call score for the explained variance alone."
            )
        losses, reference = [], None
        for rows in None, *replacements:
            hooks = {} if rows is None else {hook: partial(_replace_rows, mask, rows)}
            log_probabilities = self._run_forward(tokens, hooks).logits.float().log_softmax(-1)
            reference = log_probabilities if reference is None else reference
            next_tokens = torch.tensor(np.roll(tokens, -1, axis=1).clip(0), dtype=torch.long, device=reference.device)
            cross_entropy = -log_probabilities.gather(-1, next_tokens[..., None])[..., 0]
            # A masked vocabulary entry has a log-probability of -inf in both runs.
            terms = (reference - log_probabilities).mul_(reference.exp()).masked_fill_(reference.isneginf(), 0)
            losses.append(torch.stack([cross_entropy, terms.sum(-1)]).cpu().numpy())
        return losses

    def project_to_logits(self, directions: Array) -> Array | None:
        """Return the logit lens of each row, (directions, vocabulary), or None if the width is not the model's.

        The final normalization's bias and each row's mean logit are removed: neither depends on the direction or
        changes a probability. The scale is that of a unit step in a residual stream whose RMS is 1.
        """
        head, norms = self.module.get_output_embeddings(), []
        if head is None or head.weight.shape[1] != directions.shape[1]:
            return None

        def record_norm(module: Any, *_: Any) -> None:
            norms.append(module)

        paths = [path for path, module in self._modules.items() if "Norm" in type(module).__name__]
        self._run_forward(_PROBE_TOKENS, dict.fromkeys(paths, record_norm))
        rows = torch.tensor(directions).to(head.weight)[None]
        with torch.no_grad():
            if norms:
                rows = torch.nn.functional.normalize(rows, dim=-1) * math.sqrt(rows.shape[-1])  # An RMS of 1.
                rows = (norms[-1](rows) - norms[-1](0 * rows)) / math.sqrt(rows.shape[-1])
            logits = (rows[0].to(head.weight) @ head.weight[: len(self.tokenizer)].T).float()
        return np.asarray((logits - logits.mean(-1, keepdim=True)).cpu().numpy())

    def compute_checksum(self) -> int:
        """Return a CRC of the model's class and weights."""
        checksum = zlib.crc32(type(self.module).__name__.encode())
        for parameter in self.module.parameters():
            checksum = zlib.crc32(parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy(), checksum)
        return checksum

    def _run_forward(self, tokens: Array, hooks: Mapping[str, ForwardHook]) -> Any:
        device = self.module.get_input_embeddings().weight.device
        with ExitStack() as stack, torch.no_grad(), suppress(_StopForward):
            for module in self._modules.values():
                if module.training:
                    stack.callback(setattr, module, "training", True)
                    module.training = False
            for path, hook in hooks.items():
                stack.enter_context(self._modules[path].register_forward_hook(hook, with_kwargs=True))
            ids = torch.tensor(tokens.clip(0), dtype=torch.long, device=device)
            mask = torch.tensor(tokens >= 0, dtype=torch.long, device=device)
            return self.module(ids, attention_mask=mask, use_cache=False, return_dict=True)
        return None


def _load_model(name: str, device: str) -> Any:
    dtype = torch.float32 if device == "cpu" else "auto"  # Most CPUs emulate 16-bit arithmetic.
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False).to(device)


def _get_hidden_states(value: Any) -> Any:
    """Return `value` or its first element if that is a floating-point tensor, and otherwise None."""
    if isinstance(value, Mapping):
        value = tuple(value.values())
    value = value[0] if isinstance(value, tuple | list) and value else value
    return value if isinstance(value, torch.Tensor) and value.is_floating_point() else None


def _copy_output(hook: str, output: Any, token_shape: tuple[int, ...]) -> Array:
    """Copy, because a later module may modify the tensor in place. Some modules flatten sequences and positions."""
    tensor = _get_hidden_states(output)
    if tensor is None or not (tensor.shape[:2] == token_shape or tensor.shape[:-1] == (math.prod(token_shape),)):
        description = type(output).__name__ if tensor is None else f"shape {tuple(tensor.shape)}"
        raise ValueError(f"{hook} does not output one vector per token: tokens of {token_shape} give {description}.")
    return np.array(convert_to_array(hook, tensor.reshape(*token_shape, -1)), order="C")


def _replace_rows(mask: Array, rows: Array, _module: Any, _args: Any, _kwargs: Any, output: Any) -> Any:
    tensor = _get_hidden_states(output)
    patched = tensor.reshape(*mask.shape, -1).clone()
    patched[torch.tensor(mask, device=tensor.device)] = torch.tensor(upcast_bfloat16(rows)).to(tensor)
    patched = patched.reshape(tensor.shape)
    if isinstance(output, Mapping):
        return type(output)(**{**output, next(iter(output)): patched})
    return patched if output is tensor else (patched, *output[1:])
