"""The elements of a report. Every string is plain text."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes

from deltaprop.backends.ops import Array
from deltaprop.display import DisplayTable

_MAX_METADATA_ENTRIES, _MAX_ENTRY_LENGTH = 50, 1000


class Plot(NamedTuple):
    alt_text: str
    draw: Callable[..., Axes]  # Called as draw(ax=ax).
    inches: tuple[float, float] = (5.2, 3.6)


class Thumbnail(NamedTuple):
    pixels: Array  # (height, width) or (height, width, 3), in any range.
    caption: Sequence[str]


class FeatureCard(NamedTuple):
    title: str
    contexts: Sequence[tuple[str, Sequence[tuple[str, float]]]]  # A label, and each token's text and activation.
    histogram: Sequence[int]  # The counts of equal bins from 0 to `max_activation`.
    max_activation: float
    tables: Sequence[DisplayTable]


Block = str | DisplayTable | Plot | FeatureCard | list[Thumbnail]


class Section(NamedTuple):
    title: str
    blocks: Sequence[Block]


def describe_omitted(count: int) -> list[str]:
    return [f"And {count:,} more."] * (count > 0)


def create_metadata_sections(metadata: Any) -> list[Section]:
    """Return no section if there is no metadata."""
    if isinstance(metadata, dict):
        lines = [f"{name}: {_format_json(value)}" for name, value in metadata.items()]
    else:
        lines = [] if metadata is None else [_format_json(metadata)]
    shown = [line[:_MAX_ENTRY_LENGTH] + "…" * (len(line) > _MAX_ENTRY_LENGTH) for line in lines[:_MAX_METADATA_ENTRIES]]
    return [Section("Metadata", [*shown, *describe_omitted(len(lines) - len(shown))])] if lines else []


def _format_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
