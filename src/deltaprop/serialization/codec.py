"""Saving, pickling and copying, derived from a model's `state` and `from_state`."""

import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from numpy.typing import NDArray

from deltaprop.serialization.migrations import FORMAT_VERSION, migrate_pickle


class SerializableModel:
    """The base of every model. A subclass implements `state` and the class method `from_state`."""

    _model_type: ClassVar[str]
    _excluded_attributes: ClassVar[tuple[str, ...]]  # Not pickled: `from_state` rebuilds them, or they are caches.
    _write_archive: ClassVar[Callable[..., None]]

    def state(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        """Return the model's config and its named arrays."""
        raise NotImplementedError

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, for `deltaprop.load`. It includes any optimizer state, and no code.

        Args:
            path: The output file. An existing file is replaced atomically.

        Raises:
            ValueError: If the model is not fitted, or has a value that a file cannot store.
        """
        config, arrays = self.state()
        type(self)._write_archive(path, self._model_type, self._encode_config(config), arrays)

    def _encode_config(self, config: dict[str, Any]) -> Mapping[str, Any]:
        """Return `config` with JSON types only."""
        return config

    def _get_restore_options(self) -> dict[str, Any] | None:
        """Return the keywords that `from_state` needs to restore this model, or None if it is not fitted."""
        raise NotImplementedError

    def _get_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._excluded_attributes}

    def __getstate__(self) -> dict[str, Any]:
        options = self._get_restore_options()
        state = None if options is None else self.state()
        return {
            "format_version": FORMAT_VERSION,
            "state": state,
            "options": options,
            "attributes": self._get_attributes(),
        }

    def __setstate__(self, pickled: Any) -> None:
        pickled, restored = migrate_pickle(self._model_type, pickled), {}
        if pickled["state"]:
            # A user's subclass may have another constructor, so the library's class restores the state.
            base: Any = next(cls for cls in type(self).__mro__ if "_model_type" in vars(cls))
            restored = vars(base.from_state(*pickled["state"], **pickled["options"]))
        fitted_attributes = {name: value for name, value in restored.items() if name.endswith("_")}
        vars(self).update(restored | pickled["attributes"] | fitted_attributes)
