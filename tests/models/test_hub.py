"""Transfers to and from the Hub. Uploads are mocked, and downloads use the real client's offline cache."""

import shutil
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
from huggingface_hub import HfApi
from huggingface_hub.errors import RemoteEntryNotFoundError

from gaussiantoken import GaussianTokenizer, InputError
from tests.helpers import make_tiny_tokenizer


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Replace `HfApi` by an autospec mock that uploads into the offline cache."""
    repository, client_class = tmp_path / "models--someone--tokenizer", create_autospec(HfApi)
    client = client_class.return_value
    (repository / "refs").mkdir(parents=True)

    def download_file(repo_id, filename, *, revision):
        if not (ref := repository / "refs" / (revision or "main")).exists():
            raise RemoteEntryNotFoundError(filename, response=SimpleNamespace(headers={}, request=None))
        return repository / "snapshots" / ref.read_text() / filename

    def upload_directory(*, repo_id, folder_path, revision, commit_message):
        commit = str(client.upload_folder.call_count) * 40
        shutil.copytree(folder_path, repository / "snapshots" / commit)
        (repository / "refs" / (revision or "main")).write_text(commit)
        return SimpleNamespace(oid=commit)

    client.create_repo.return_value = SimpleNamespace(repo_id="someone/tokenizer")
    client.hf_hub_download.side_effect, client.upload_folder.side_effect = download_file, upload_directory
    monkeypatch.setattr("huggingface_hub.HfApi", client_class)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return SimpleNamespace(snapshots=repository / "snapshots", client=client)


def test_each_pushed_revision_loads(hub):
    first, second, third = make_tiny_tokenizer(), make_tiny_tokenizer(), make_tiny_tokenizer()
    commit = first.push_to_hub("tokenizer")
    second.push_to_hub("someone/tokenizer")
    third.push_to_hub("someone/tokenizer", revision="trial")
    hub.client.create_branch.assert_called_once_with("someone/tokenizer", branch="trial", exist_ok=True)
    assert GaussianTokenizer.from_pretrained("someone/tokenizer", commit).token_id == first.token_id
    assert GaussianTokenizer.from_pretrained("someone/tokenizer").token_id == second.token_id
    assert GaussianTokenizer.from_pretrained("someone/tokenizer@trial").token_id == third.token_id


def test_push_creates_a_private_repository_by_default(hub):
    make_tiny_tokenizer().push_to_hub("tokenizer")
    hub.client.create_repo.assert_called_once_with("tokenizer", private=True, exist_ok=True)


def test_push_preserves_an_edited_card(hub):
    first_commit = make_tiny_tokenizer().push_to_hub("someone/tokenizer")
    (hub.snapshots / first_commit / "README.md").write_text("Edited card")
    second_commit = make_tiny_tokenizer().push_to_hub("someone/tokenizer")
    assert second_commit != first_commit and (hub.snapshots / second_commit / "README.md").read_text() == "Edited card"


def test_push_rejects_a_repository_of_another_library(hub):
    commit = make_tiny_tokenizer().push_to_hub("someone/tokenizer")
    (hub.snapshots / commit / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(InputError, match=r"^someone/tokenizer/config\.json will not be overwritten"):
        make_tiny_tokenizer().push_to_hub("someone/tokenizer")
    assert [path.name for path in hub.snapshots.iterdir()] == [commit]


@pytest.mark.parametrize(("repo_id", "revision"), [("someone/tokenizer", "absent"), ("someone/other", None)])
def test_missing_revision_or_repository_raises_file_not_found(hub, repo_id, revision):
    make_tiny_tokenizer().push_to_hub("someone/tokenizer")
    with pytest.raises(FileNotFoundError, match=r"the Hub did not serve config\.json"):
        GaussianTokenizer.from_pretrained(repo_id, revision)
