"""`Activations`: detect the type of a source of rows, and read it."""

import itertools
import math
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral, Number
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from deltaprop.files.activations.discovery import find_files, find_shards, sort_naturally
from deltaprop.files.activations.pairing import PairedShardIterator, pair_stored_shards
from deltaprop.files.activations.random_access import RandomAccessRows
from deltaprop.files.activations.selection import ShardIterator, read_mask
from deltaprop.files.activations.sequential import SequentialRows
from deltaprop.files.activations.shard import Array, Shard

_VALUES_PER_BLOCK = 1 << 22
_ORIGIN_DTYPE = np.dtype([("file", object), ("sequence", np.int64), ("position", np.int64)])


class _ShardSource(NamedTuple):
    start_pass: Callable[[], Iterator[Shard]]
    is_stored: bool  # Whether its rows can be read in any order.
    repeatable: bool = True
    is_indexable: bool = True


class Activations:
    """Rows for an autoencoder or a transcoder, which need not fit in memory.

    Each file or batch has the shape (rows, width) or (sequences, positions, width), in any real dtype or bfloat16.
    Headers are validated on opening. NaN or infinity in a selected row raises a `ValueError` when that row is read.

    Args:
        source: An array, a data frame or a tensor; a `.npy`, `.safetensors` or IDX file; a directory or a list of such
            files; or any iterable of batches. A batch is an array, a tensor, or a dict or tuple of them.
        pattern: A glob that selects the shards of a directory. By default, all `.npy` and `.safetensors` files.
        key: The tensor to read from a safetensors file, a dict or a tuple. By default, the only candidate.
        mask: 1 for each selected row and 0 for padding: an array for all the data, a list with one per shard, the key
            of a tensor in each shard, or a file name or glob such as `"mask-*.npy"` in the shards' directory. By
            default, a shard's tensor "deltaprop.mask" if it has one, as in a cache of `ModelActivations`.
        skip: The number of positions to drop from the start of every sequence.
        buffer_bytes: The maximum size of the shuffle buffer. A 2-D array in memory, without targets, needs none.
        targets: A transcoder's targets: another source or `Activations`, paired with `source` shard by shard. If a
            shard has the sequences and positions of its inputs, their `mask` and `skip` apply to it.
        target_key: The tensor that holds the targets, in each shard of `targets`, or by default of `source`.

    Attributes:
        width: The number of input columns.
        target_width: The number of target columns, or 0. A row that is read has its inputs and then its targets.
        n_rows: The number of selected rows, or None for a stream.
        first_position: The lowest position that `skip` and `mask` select in any sequence. For a stream, `skip`.

    Raises:
        ValueError: If a file is corrupt, no row is selected, or the shapes of shards and masks do not match.

    >>> data = Activations(np.ones((2, 4, 8)), mask=[[1, 1, 1, 0], [1, 1, 1, 1]], skip=1)
    >>> data.n_rows, data.width, data.origin([1, 2]).tolist()
    (5, 8, [('X', 0, 2), ('X', 1, 1)])
    """

    # For a subclass that knows where its rows come from. `fit` copies them to the model.
    metadata: Mapping[str, Any] = MappingProxyType({})
    activation_settings: Mapping[str, Any] = MappingProxyType({})

    def __init__(
        self,
        source: Any,
        *,
        pattern: str | None = None,
        key: str | int | None = None,
        mask: Any = None,
        skip: int = 0,
        buffer_bytes: int = 512 << 20,
        targets: Any = None,
        target_key: str | int | None = None,
    ) -> None:
        _validate_count("skip", skip, minimum=0)
        _validate_count("buffer_bytes", buffer_bytes, minimum=1)
        if targets is None:
            shards = _open_shards("X", source, pattern, key, mask, skip, target_key)
        elif targets is source and isinstance(source, Iterator):
            raise ValueError("The inputs and the targets are the same iterator. Set target_key instead of targets.")
        else:
            shards = _pair_sources(
                _open_shards("X", source, pattern, key, mask, skip), _open_shards("y", targets, key=target_key)
            )
        self._rows: RandomAccessRows | SequentialRows = (
            RandomAccessRows(shards.start_pass(), buffer_bytes)
            if shards.is_stored
            else SequentialRows(
                shards.start_pass, buffer_bytes, repeatable=shards.repeatable, is_indexable=shards.is_indexable
            )
        )
        self.buffer_bytes, self._is_indexable, self.target_width = (
            buffer_bytes,
            shards.is_indexable,
            self._rows.target_width,
        )
        self.width, self.n_rows = self._rows.width - self.target_width, self._rows.n_rows
        self.first_position: int = (
            self._rows.first_position
            if isinstance(self._rows, RandomAccessRows)
            else source.first_position
            if isinstance(source, Activations)
            else int(skip)
        )

    @property
    def repeatable(self) -> bool:
        """False for an iterator, which has only one pass, and for an iterable whose second pass was empty."""
        return self._rows.repeatable

    @property
    def has_unused_rows(self) -> bool:
        """Whether this reader may have taken rows from a stream that no pass has used yet."""
        return isinstance(self._rows, SequentialRows) and self._rows.has_unused_rows

    def __repr__(self) -> str:
        row_count = "a stream of" if self.n_rows is None else f"{self.n_rows:,}"
        targets = f", with targets of {self.target_width}" if self.target_width else ""
        return f"<Activations: {row_count} rows of {self.width}{targets}>"

    def split_rows(self, rows: Array) -> tuple[Array, Array]:
        """Separate the inputs from the targets.

        Args:
            rows: From `blocks`, `shuffled` or `sample`.

        Returns:
            Views of the shapes (rows, width) and (rows, target_width).
        """
        return rows[:, : self.width], rows[:, self.width :]

    def blocks(self) -> Iterator[Array]:
        """Read all rows in order.

        Returns:
            An iterator over blocks of a few million values.
        """
        return self._rows.iter_blocks(max(1, _VALUES_PER_BLOCK // self._rows.width))

    def shuffled(
        self, seed: int, pass_number: int, batch_size: int, first_row: int = 0, max_rows: float = math.inf
    ) -> Iterator[tuple[Array, Array]]:
        """Read one pass in a random order.

        Args:
            seed: With `pass_number`, determines the order.
            pass_number: The index of the pass.
            batch_size: Every chunk but the last has a multiple of this many rows.
            first_row: The number of rows of the pass to skip, in order to resume it.
            max_rows: Limits a stream's pass to its first rows. An iterator keeps the others for the next pass.

        Returns:
            An iterator over `(rows, order)`, each of which represents `rows[order]` and is valid until the next.

        Raises:
            ValueError: If `batch_size` is not positive, or `first_row` is not a multiple of it.
        """
        _validate_count("batch_size", batch_size, minimum=1)
        if first_row < 0 or first_row % batch_size:
            raise ValueError(
                f"first_row is {first_row}, but must be a non-negative multiple of batch_size={batch_size}."
            )
        if isinstance(self._rows, SequentialRows):
            return self._rows.iter_shuffled((seed, pass_number), batch_size, first_row, max_rows)
        return self._rows.iter_shuffled((seed, pass_number), batch_size, first_row)

    def requeue_unused_rows(self, used_row_count: int) -> None:
        """End a `shuffled` pass early. An iterator's next pass starts with the rows that were read but not used.

        Args:
            used_row_count: The number of rows of the pass that were used.
        """
        if isinstance(self._rows, SequentialRows):
            self._rows.requeue_unused_rows(used_row_count)

    def sample(self, n: int) -> Array:
        """Draw a fixed sample from all the data, or from the start of a stream without consuming it.

        Args:
            n: The maximum number of rows.

        Returns:
            The rows, (n, width + target_width).

        Raises:
            ValueError: If `n` is not an integer >= 1.
        """
        _validate_count("n", n, minimum=1)
        return self._rows.sample_rows(n)

    def attach_targets(self, targets: Any) -> "Activations":
        """Pair these rows with a transcoder's targets. `fit` and `evaluate` call this, and a subclass may override it.

        Args:
            targets: As in `Activations`.

        Returns:
            A new reader of the pairs.

        Raises:
            ValueError: If the targets do not match the rows.
        """
        return Activations(self, targets=targets, buffer_bytes=self.buffer_bytes)

    def extend_evaluation[T](self, model: Any, result: T) -> T:
        """Add the metrics that depend on the rows' source. `evaluate` calls this, and a subclass may override it.

        Args:
            model: A fitted autoencoder or transcoder.
            result: Its reconstruction metrics on these rows.

        Returns:
            `result`, or an instance of a subclass with more metrics.
        """
        return result

    def restore_shape(self, values: Array) -> Array:
        """Arrange one result per row as the rows were arranged. A stream must have been read by `blocks`.

        Args:
            values: (rows, columns), in the order of `blocks`.

        Returns:
            (sequences, positions, columns), with zeros where `mask` or `skip` drops a row. 2-D data stays 2-D.

        Raises:
            ValueError: If the shards differ in their number of positions.
        """
        first, *others = layouts = self._rows.layouts
        for layout in others:
            if layout.shape[1:] != first.shape[1:]:
                raise ValueError(
                    f"The shards have no common shape: the rows of {first.name} have the shape {first.shape}, "
                    f"and those of {layout.name} {layout.shape}."
                )
        shape = sum(layout.shape[0] for layout in layouts), *first.shape[1:]
        if math.prod(shape) == len(values):
            return values.reshape(*shape, -1)
        result, first_row, first_sequence = np.zeros((*shape, values.shape[1]), values.dtype), 0, 0
        for layout in layouts:
            sequences, positions = layout.locate_rows(np.arange(layout.n_rows))
            result[(first_sequence + sequences, positions)[: len(shape)]] = values[first_row:][: layout.n_rows]
            first_row, first_sequence = first_row + layout.n_rows, first_sequence + layout.shape[0]
        return result

    def origin(self, rows: ArrayLike) -> np.recarray[Any, Any]:
        """Locate rows in their files or batches.

        Args:
            rows: Row indices, in the order of `blocks`. -1, the padding of `top_rows`, gives (None, -1, -1).

        Returns:
            Records of `file`, `sequence` and `position`, in the shape of `rows`. Sequences are counted within their
            file or batch, and 2-D data has one position per sequence.

        Raises:
            IndexError: If an index is out of range.
        """
        layouts, indices = self._rows.layouts, np.asarray(rows, np.int64)
        starts = np.cumsum([0, *(layout.n_rows for layout in layouts)])
        if (invalid := indices[(indices < -1) | (indices >= starts[-1])]).size:
            raise IndexError(f"There is no row {invalid[0]} among the {starts[-1]} that are known.")
        flat, origins = indices.ravel(), np.full(indices.size, np.array((None, -1, -1), _ORIGIN_DTYPE))
        shards = np.searchsorted(starts, flat, side="right") - 1
        for i in np.unique(shards[flat >= 0]):
            in_shard = shards == i
            origins["file"][in_shard] = layouts[i].name
            origins["sequence"][in_shard], origins["position"][in_shard] = layouts[i].locate_rows(
                flat[in_shard] - starts[i]
            )
        return origins.reshape(indices.shape).view(np.recarray)


def _open_shards(
    name: str,
    source: Any,
    pattern: str | None = None,
    key: str | int | None = None,
    mask: Any = None,
    skip: int = 0,
    target_key: str | int | None = None,
) -> _ShardSource:
    """`name` is "X" or "y", for messages about data that has no file name."""
    if isinstance(source, Activations):
        if source.target_width or skip or any(option is not None for option in (pattern, key, mask, target_key)):
            raise ValueError(f"{name} is {source!r}, so it cannot take other targets, pattern, key, mask or skip.")
        is_stored = isinstance(source._rows, RandomAccessRows)
        return _ShardSource(source._rows.iter_shards, is_stored, source.repeatable, source._is_indexable)
    if isinstance(source, Iterator):
        source = _sort_if_paths(source)
    is_directory = _is_path(source) and stat.S_ISDIR(Path(source).stat().st_mode)  # Raises FileNotFoundError.
    if pattern is not None and not is_directory:
        raise ValueError(f"pattern {pattern!r} selects files from a directory, but the data is not a directory.")
    mask_files = _find_mask_files(source, mask)
    options = key, _normalize_mask(mask_files or mask), skip, target_key
    if (items := _list_stored_items(name, source, pattern, mask_files)) is not None:
        return _ShardSource(lambda: ShardIterator(items, *options), is_stored=True)
    return _ShardSource(
        lambda: ShardIterator(zip(_iter_batch_names(name), source, strict=False), *options),
        is_stored=False,
        repeatable=not isinstance(source, Iterator),
        is_indexable=_is_map_style_loader(source),
    )


def _pair_sources(inputs: _ShardSource, targets: _ShardSource) -> _ShardSource:
    if inputs.is_stored and targets.is_stored:
        shards = pair_stored_shards(list(inputs.start_pass()), list(targets.start_pass()))
        return _ShardSource(shards.__iter__, is_stored=True)
    return _ShardSource(
        lambda: PairedShardIterator(inputs.start_pass(), targets.start_pass()),
        is_stored=False,
        repeatable=inputs.repeatable and targets.repeatable,
        is_indexable=inputs.is_indexable and targets.is_indexable,
    )


def _iter_batch_names(name: str) -> Iterator[str]:
    return map(("Batch {}" if name == "X" else f"Batch {{}} of {name}").format, itertools.count())


def _list_stored_items(
    name: str, source: Any, pattern: str | None, mask_files: list[Path]
) -> list[tuple[str, Any]] | None:
    """Return each shard's name and its path or content, or None for a stream."""
    if _is_path(source):
        source = find_shards(Path(source), pattern, exclude=mask_files) if Path(source).is_dir() else [source]
    if isinstance(source, list | tuple) and not (source and _is_row(source[0])):
        batches = zip(_iter_batch_names(name), source, strict=False)
        return [(str(item), Path(item)) if _is_path(item) else (batch_name, item) for batch_name, item in batches]
    is_array = isinstance(source, list | tuple | Mapping) or hasattr(source, "__array__") or hasattr(source, "toarray")
    if is_array or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        return [(str(getattr(source, "filename", None) or name) if isinstance(source, np.memmap) else name, source)]
    return None


def _sort_if_paths(source: Iterator[Any]) -> Any:
    """Sort an iterator of paths, because the order of `Path.glob` is unspecified."""
    start = list(itertools.islice(source, 1))
    items = itertools.chain(start, source)
    return sort_naturally(map(Path, items)) if start and _is_path(start[0]) else items


def _find_mask_files(source: Any, mask: Any) -> list[Path]:
    """Return the files that `mask` names. Any other string is a tensor's key."""
    if isinstance(mask, list | tuple) and mask and _is_path(mask[0]):
        return [Path(item) for item in mask]
    if not _is_path(mask):
        return []
    if Path(mask).suffix not in (".npy", ".safetensors") and isinstance(mask, str) and "*" not in mask:
        return []
    first = source[0] if isinstance(source, list | tuple) and source else source
    directory = Path() if not _is_path(first) else Path(first) if Path(first).is_dir() else Path(first).parent
    files = find_files(directory, os.fspath(mask)) or find_files(Path(), os.fspath(mask))
    if not files:
        raise ValueError(f"No file in {directory} matches the mask {os.fspath(mask)!r}.")
    return files


def _normalize_mask(mask: Any) -> str | int | list[Any] | Array | None:
    if mask is None or isinstance(mask, str | int):
        return mask
    if isinstance(mask, list | tuple) and mask and (isinstance(mask[0], Path) or getattr(mask[0], "ndim", 0) > 0):
        return list(mask) if len(mask) > 1 else read_mask(mask[0])
    return read_mask(mask)


def _is_map_style_loader(source: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    return bool(data and isinstance(source, data.DataLoader) and not isinstance(source.dataset, data.IterableDataset))


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_row(value: Any) -> bool:
    """Whether a list that starts with `value` is itself an array, rather than a list of batches."""
    if isinstance(value, list | tuple):
        return not value or (_is_row(value[0]) and not hasattr(value[0], "__array_ufunc__")) or np.isscalar(value[0])
    return isinstance(value, Number) or getattr(value, "ndim", 2) < 2


def _validate_count(name: str, value: Any, *, minimum: int) -> None:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer >= {minimum}, not {value!r}.")
