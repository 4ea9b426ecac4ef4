"""Transfer models to and from the Hugging Face Hub. Its client is slow to import, so it loads on first use."""

import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from gaussiantoken.errors import InputError
from gaussiantoken.models.model_card import CARD_FILE
from gaussiantoken.models.storage import CONFIG_FILE

# owner/name[/subfolder][@revision]
HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/(?P<subfolder>\w[\w./-]*))?(?:@(?P<revision>\S+))?")


def download_first_file(repository: str, revision: str | None, names: Sequence[PurePosixPath]) -> tuple[Path, str]:
    """Download the first of the files `names` that the repository has. Return its cached path and its commit."""
    from huggingface_hub import hf_hub_download

    errors = []
    for name in names:
        try:
            path = Path(hf_hub_download(repository, str(name), revision=revision))
        except Exception as error:  # the client raises its HTTP library's exceptions too
            errors.append(error)
        else:
            return path, path.parents[len(name.parts) - 1].name
    raise _describe_failure(repository, " or ".join(map(str, names)), errors[0]) from errors[0]


def download_matching_files(repository: str, commit: str, pattern: str) -> None:
    """Download the files that match the glob `pattern` into the commit's snapshot in the cache."""
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(repository, revision=commit, allow_patterns=pattern)
    except Exception as error:
        raise _describe_failure(repository, pattern, error) from error


def _describe_failure(repository: str, files: str, error: Exception) -> FileNotFoundError:
    return FileNotFoundError(
        f"{repository} is not a local directory, and the Hub did not serve {files}: {' '.join(str(error).split())} "
        "A model in a subdirectory needs subfolder=, or an id of the form owner/name/subfolder"
    )


def upload_model(
    save: Callable[[Path], None],
    repository: str,
    revision: str | None,
    private: bool,
    token: str | None,
    message: str,
) -> str:
    """Commit what `save` writes to a directory, and return the commit.

    The directory holds the repository's card and config, so `save` keeps an edited card and refuses a foreign model.
    """
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RemoteEntryNotFoundError

    hub = HfApi(token=token)
    repository = hub.create_repo(repository, private=private, exist_ok=True).repo_id
    if revision not in (None, "main"):
        hub.create_branch(repository, branch=revision, exist_ok=True)
    with tempfile.TemporaryDirectory() as staging_directory:
        for name in (CARD_FILE, CONFIG_FILE):
            with suppress(RemoteEntryNotFoundError):
                shutil.copyfile(hub.hf_hub_download(repository, name, revision=revision), Path(staging_directory, name))
        try:
            save(Path(staging_directory))
        except InputError as error:
            raise InputError(str(error).replace(staging_directory, repository)) from error
        return hub.upload_folder(
            repo_id=repository, folder_path=staging_directory, revision=revision, commit_message=message
        ).oid
