"""Splice a dictionary's outputs into the language model, and measure the effect. The definitions are SAELens's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.display import DisplayTable
from deltaprop.estimators.autoencoder.results import Reconstruction
from deltaprop.files.tensors import upcast_bfloat16
from deltaprop.language.documents import PADDING_ID
from deltaprop.language.store import ActivationStore

_MAX_LOGITS_PER_BATCH = 1 << 24
_MIN_NORM = 1e-4
_TABLE_COLUMNS = "ce_loss_recovered", "kl_divergence", "cosine_similarity", "l2_ratio", "fvu"


@dataclass(frozen=True, repr=False, kw_only=True)
class SplicedReconstruction(Reconstruction):
    """A `Reconstruction`, with the effect of replacing the hook's output x by the dictionary's output x̂.

    Every metric is a mean over the rows. Losses are in nats, and ablation sets x to 0.

    Attributes:
        ce_loss: The next-token cross-entropy of the unchanged model.
        ce_loss_spliced: The same with x̂.
        ce_loss_ablated: The same with ablation.
        kl_divergence: KL(unchanged ‖ spliced) of the next-token distributions.
        kl_divergence_ablated: KL(unchanged ‖ ablated).
        cosine_similarity: The cosine of x and x̂.
        l2_ratio: ‖x̂‖ / ‖x‖.
    """

    ce_loss: float
    ce_loss_spliced: float
    ce_loss_ablated: float
    kl_divergence: float
    kl_divergence_ablated: float
    cosine_similarity: float
    l2_ratio: float

    @property
    def ce_loss_recovered(self) -> float:
        """(ce_loss_ablated - ce_loss_spliced) / (ce_loss_ablated - ce_loss), or NaN if ablation has no effect."""
        return (self.ce_loss_ablated - self.ce_loss_spliced) / (self.ce_loss_ablated - self.ce_loss or math.nan)

    def table(self) -> DisplayTable:
        table = super().table()
        note = (
            f"The next-token loss is {self.ce_loss:.3f} unchanged, {self.ce_loss_spliced:.3f} spliced "
            f"and {self.ce_loss_ablated:.3f} with zero ablation."
        )
        names = *_TABLE_COLUMNS, "l0", "dead_fraction"
        return DisplayTable(table.title, names, [[getattr(self, name) for name in names]], [note, *table.notes])

    def to_json(self) -> dict[str, float | None]:
        """Return every metric by name. An undefined one is None."""
        _, names, (values,), _ = super().table()
        other_names = *_TABLE_COLUMNS, "ce_loss", "ce_loss_spliced", "ce_loss_ablated", "kl_divergence_ablated"
        metrics: dict[str, Any] = dict(zip(names, values, strict=True))
        metrics |= {name: getattr(self, name) for name in other_names}
        return {name: value if np.isfinite(value) else None for name, value in metrics.items()}


def evaluate_splice(
    store: ActivationStore, hook: str, target_hook: str, predict: Callable[[Array], Array], result: Reconstruction
) -> SplicedReconstruction:
    """Extend `result` with the effect of replacing the output of `target_hook` by `predict(output of hook)`."""
    model, sequences = store.model, store.sequences
    batch_size = min(store.batch_size, _MAX_LOGITS_PER_BATCH // (sequences.context_size * model.vocabulary_size) or 1)
    loss_sums, divergence_sums, cosine_sum, ratio_sum, loss_count = np.zeros(3), np.zeros(3), 0.0, 0.0, 0
    for tokens in store.iter_tokens("Evaluating", batch_size):
        if not (mask := sequences.compute_mask(tokens)).any():
            continue
        outputs = model.read_outputs(tokens, {hook, target_hook})
        targets = upcast_bfloat16(outputs[target_hook][mask]).astype(np.float64)
        predictions = predict(upcast_bfloat16(outputs[hook][mask]))
        target_norms, predicted_norms = np.linalg.norm(targets, axis=1), np.linalg.norm(predictions, axis=1)
        cosine_sum += ((targets * predictions).sum(axis=1) / (target_norms * predicted_norms).clip(1e-16)).sum()
        ratio_sum += (predicted_norms / np.where(target_norms < _MIN_NORM, 1, target_norms)).sum()

        losses = np.array(model.compute_losses(tokens, mask, target_hook, [predictions, 0 * predictions]), np.float64)
        has_next_token = mask[:, :-1] & (tokens[:, 1:] != PADDING_ID)
        loss_sums += losses[:, 0, :, :-1][:, has_next_token].sum(axis=1)
        divergence_sums += losses[:, 1][:, mask].sum(axis=1)
        loss_count += int(has_next_token.sum())
    ce_loss, spliced, ablated = (loss_sums / (loss_count or math.nan)).tolist()
    _, divergence, ablated_divergence = (divergence_sums / result.n_rows).tolist()
    return SplicedReconstruction(
        **vars(result), ce_loss=ce_loss, ce_loss_spliced=spliced, ce_loss_ablated=ablated,
        kl_divergence=divergence, kl_divergence_ablated=ablated_divergence,
        cosine_similarity=float(cosine_sum / result.n_rows), l2_ratio=float(ratio_sum / result.n_rows),
    )  # fmt: skip
