"""A validator and a warning helper that the estimators share."""

import json
import os
import warnings
from pathlib import Path

_PACKAGE_DIRECTORY = f"{Path(__file__).parent}{os.sep}"


def check_metadata(metadata: object) -> None:
    """Raise `ValueError` before training if `metadata` could not be saved."""
    try:
        json.dumps(metadata)
    except (TypeError, ValueError) as error:
        raise ValueError(f"metadata is saved as JSON: {error}.") from None


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the estimator's caller."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
