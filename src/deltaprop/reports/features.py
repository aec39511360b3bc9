"""The feature browser: a card for each of some latents of a dictionary on a language model."""

import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.display import DisplayTable
from deltaprop.language import ModelActivations
from deltaprop.language.features import Feature, describe_features
from deltaprop.reports.blocks import Block, FeatureCard

_BIN_COUNT = 20
_VISIBLE_WHITESPACE = {"\n": "↵", "\t": "⇥"}


def create_feature_blocks(model: Any, data: ModelActivations, latents: Array) -> Iterator[Block]:
    features = list(describe_features(model, data, latents))
    yield "A context is shaded by activation. Point at a token for its value, or at a maximum for its location."
    if features[0].promoted:
        yield (
            "Promoted and suppressed tokens are the direct effect of the latent's decoder row on the logits, "
            "as if it were added to the last layer's residual stream."
        )
    yield from map(_create_card, features)


def _create_card(feature: Feature) -> FeatureCard:
    contexts = [
        (f"sequence {sequence}, position {position}", [(_escape_controls(text), value) for text, value in spans])
        for sequence, position, spans in feature.contexts
    ]
    maximum = float(feature.activations.max(initial=0))
    histogram = np.histogram(feature.activations, _BIN_COUNT, (0, maximum))[0].tolist() if maximum else []
    tables = [
        DisplayTable(title, ("token", "logit"), [(_format_token(text), f"{logit:+.2f}") for text, logit in tokens])
        for title, tokens in (("Promoted", feature.promoted), ("Suppressed", feature.suppressed))
        if tokens
    ]
    title = f"Latent {feature.latent}: active on {100 * feature.firing_rate:.3g}% of tokens"
    return FeatureCard(title, contexts, histogram, maximum, tables)


def _format_token(text: str) -> str:
    return _escape_controls(text).replace(" ", "␣")


def _escape_controls(text: str) -> str:
    """Make control and format characters visible. They could otherwise hide a token or reorder the line."""
    return "".join(
        _VISIBLE_WHITESPACE.get(character, ascii(character)[1:-1])
        if unicodedata.category(character) in ("Cc", "Cf", "Zl", "Zp")
        else character
        for character in text
    )
