"""Migrations of a tabular model's column schema."""

from typing import Any

_METADATA_KEY = "table_file"  # Version 1 stored a training file's schema in the user's `metadata`.
_COLUMN_KEYS = {"gap_share": "missing_rate", "new_share": "unseen_rate", "n_plain": "one_hot_count"}
_SCHEMA_KEYS = {"kind": "type", "largest": "max_magnitude", "gaps": "missing_tokens", "forced": "is_coerced"}
_SCHEMA_BY_COLUMN_TYPE = {"number": {"type": "number", "unit": ""}, "date": {"type": "date"}}


def migrate_version_1(config: dict[str, Any]) -> None:
    """Convert `config` to version 2 in place."""
    config["training_row_count"] = config["summary"]["n_rows"]
    config["columns"] = [_rename_keys(column, _COLUMN_KEYS) for column in config["columns"]]
    for column in config["columns"]:
        if column["type"] == "category":  # Its keys have normalised numbers, but are case-sensitive.
            column |= {"hashed_keys": [], "folds_text": False}
    columns = {
        column["name"]: _SCHEMA_BY_COLUMN_TYPE.get(column["type"], {"type": "text"}) for column in config["columns"]
    }
    config["schema"] = {"columns": columns}
    metadata = config["metadata"]
    if isinstance(metadata, dict) and isinstance(stored := metadata.get(_METADATA_KEY), dict) and "schema" in stored:
        config["metadata"] = {key: value for key, value in metadata.items() if key != _METADATA_KEY} or None
        for name, column in stored["schema"]["columns"].items():
            # A model that was refitted in Python kept this metadata, but may use a column as another type.
            if name not in columns or (columns[name]["type"] == "text") == (column["kind"] == "text"):
                columns[name] = _rename_keys(column, _SCHEMA_KEYS) | {"has_na_tokens": column["kind"] == "text"}
                del columns[name]["levels"]
        config["schema"] = stored["schema"] | {"columns": columns, "targets": stored["targets"]}


def _rename_keys(entry: dict[str, Any], new_keys: dict[str, str]) -> dict[str, Any]:
    return {new_keys.get(key, key): value for key, value in entry.items()}
