"""Download a model from the Hugging Face Hub."""

import glob
import os
from pathlib import Path, PurePosixPath

from deltaprop.exchange.directories import CONFIG_FILENAME, RUN_CONFIG_FILENAME, WEIGHTS_FILENAMES

URI_PREFIX = "hf://"


def resolve_model_path(name: str | os.PathLike[str]) -> Path:
    """Return a local path. Only a string can be a URI, because `Path` would merge its slashes."""
    return _download_model(name) if isinstance(name, str) and name.startswith(URI_PREFIX) else Path(name)


def _download_model(uri: str) -> Path:
    """Return the cached copy of `hf://OWNER/NAME[@REVISION][/PATH]`. The repository's other models are not fetched."""
    try:
        import huggingface_hub
    except ModuleNotFoundError as error:
        raise ValueError(f"Loading {uri} needs `huggingface_hub`: pip install huggingface_hub. ({error}.)") from None

    location = huggingface_hub.parse_hf_uri(uri)
    path = PurePosixPath(location.path_in_repo)
    if ".." in path.parts:
        raise ValueError(f"{uri} must not contain '..'.")
    model_files = [path, *(path / name for name in (CONFIG_FILENAME, *WEIGHTS_FILENAMES.values()))]
    run_configs = [directory / RUN_CONFIG_FILENAME for directory in (path, *path.parents)]
    snapshot = huggingface_hub.snapshot_download(
        location.id,
        repo_type=location.type,
        revision=location.revision,
        allow_patterns=[glob.escape(str(file)) for file in model_files + run_configs],
    )
    if not any(Path(str(snapshot), file).is_file() for file in model_files):
        raise ValueError(
            f"{uri} is neither a file nor a directory with one of {', '.join(WEIGHTS_FILENAMES.values())}. "
            f"Name one model of the repository: {URI_PREFIX}{location.id}/PATH."
        )
    return Path(str(snapshot), path)
