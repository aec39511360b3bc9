import json
import shutil
import sys

import numpy as np
import pytest

import deltaprop as dp
from deltaprop.cli.app import run


@pytest.fixture
def repository(autoencoder, tmp_path):
    directory = tmp_path / "repository"
    for name in "h.1", "h.2":
        dp.export(autoencoder(dp.TopK(3)), directory / name, "sparsify")
    (directory / "config.json").write_text(json.dumps({"model": "gpt2", "hookpoints": ["h.1", "h.2"]}))
    autoencoder(dp.TopK(2)).save(directory / "model[1].safetensors")
    return directory


@pytest.fixture
def downloads(peer, repository, tmp_path, monkeypatch):
    """Serve `repository` instead of the Hub, and record each download's repository, revision and files."""
    hub, calls = peer("huggingface_hub"), []

    def download_snapshot(repo_id, *, repo_type, revision, allow_patterns):
        names = sorted(path.relative_to(repository).as_posix() for path in repository.rglob("*") if path.is_file())
        selected = list(hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns))
        for name in selected:
            (tmp_path / "snapshot" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(repository / name, tmp_path / "snapshot" / name)
        calls.append((repo_type, repo_id, revision, selected))
        return str(tmp_path / "snapshot")

    monkeypatch.setattr(hub, "snapshot_download", download_snapshot)
    return calls


def test_only_the_named_model_and_its_run_config_are_downloaded(downloads, repository):
    model = dp.load("hf://owner/name@v2/h.2")
    np.testing.assert_array_equal(model.encoder_, dp.load(repository / "h.2").encoder_)
    assert model.metadata == {"model": "gpt2", "hook": "h.2"}
    assert downloads == [("model", "owner/name", "v2", ["config.json", "h.2/cfg.json", "h.2/sae.safetensors"])]


@pytest.mark.parametrize(
    "command", ["evaluate {} x.npy --device numpy", "inspect {} --out r.html", "export {} --format saelens --out copy"]
)
def test_commands_download_a_uri(command, downloads, repository, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.eye(dp.load(repository / "h.2").n_features_in_))
    assert run(command.format("hf://owner/name/h.2").split()) == 0
    assert [repository_name for _, repository_name, *_ in downloads] == ["owner/name"]


def test_uri_can_name_a_model_file(downloads):
    assert dp.load("hf://owner/name/model[1].safetensors").sparsity == dp.TopK(2)


@pytest.mark.parametrize("uri", ["hf://owner/name", "hf://owner/name/h.3"])
def test_uri_without_a_model_is_named_in_the_error(uri, downloads):
    with pytest.raises(ValueError, match=f"{uri} is neither a file nor a directory"):
        dp.load(uri)
    assert downloads[0][-1] == ["config.json"]


def test_mistyped_local_path_is_not_downloaded(downloads, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="owner/name"):
        dp.load("owner/name")
    assert not downloads


def test_missing_package_is_named_in_the_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ValueError, match="pip install huggingface_hub"):
        dp.load("hf://owner/name")
