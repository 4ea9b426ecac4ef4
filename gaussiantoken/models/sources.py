"""Resolve the `source` of `from_pretrained`: a directory, a bundled name, a Hub id or the authors' checkpoint."""

import os
from pathlib import Path, PurePosixPath

from gaussiantoken.errors import InputError
from gaussiantoken.models import hub
from gaussiantoken.models.convert import AUTHORS_CONFIG_FILE, CHECKPOINT_SUFFIX, list_checkpoints, read_checkpoint
from gaussiantoken.models.storage import (
    CONFIG_FILE,
    RUN_CONFIG_FILE,
    RUN_MODEL_DIRECTORY,
    WEIGHTS_FILE,
    StoredModel,
    read_model,
)
from gaussiantoken.utils.filesystem import expand_path


def load_stored_model(source: str | os.PathLike[str], revision: str | None, subfolder: str | None) -> StoredModel:
    """Resolve `source` as a local path, a bundled model or a Hub id, in that order. Local paths have no revision."""
    hub_id = hub.HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if revision is None:
        root = expand_path(source)
        path, bundled_models = root / (subfolder or ""), list_bundled_models()
        if (stored := _read_local_model(path)) is not None:
            return stored
        if (
            isinstance(source, str)
            and source in bundled_models
            and not (subfolder or (path / RUN_CONFIG_FILE).exists())
        ):
            return read_model(bundled_models[source])
        if root.exists():
            raise FileNotFoundError(f"{path} is not a model directory, nor a run that has reached its first checkpoint")
        # `runs/typo` has the form of a Hub id too, but its first part is a local directory.
        if hub_id is None or Path(hub_id["repository"]).parent.exists():
            raise FileNotFoundError(f"no model directory at {path}; the bundled models are {', '.join(bundled_models)}")
    if hub_id is None or (revision and hub_id["revision"]):
        raise InputError(f"revision={revision!r} requires a Hub id of the form owner/name, but got {source}")
    directory = PurePosixPath(hub_id["subfolder"] or "", subfolder or "")
    return _download_model(hub_id["repository"], revision or hub_id["revision"], directory)


def list_bundled_models() -> dict[str, Path]:
    """Return the directories of the models that come with the package, by name."""
    return {
        path.parent.name: path.parent for path in sorted(Path(__file__).parents[1].glob(f"bundled/*/{CONFIG_FILE}"))
    }


def _read_local_model(path: Path) -> StoredModel | None:
    for directory in (path, path / RUN_MODEL_DIRECTORY):
        # While a model is being replaced, only its weights are always present.
        if any((directory / name).is_file() for name in (CONFIG_FILE, WEIGHTS_FILE)):
            return read_model(directory)
    return read_checkpoint(path) if list_checkpoints(path) else None


def _download_model(repository: str, revision: str | None, directory: PurePosixPath) -> StoredModel:
    """The config file distinguishes our layout from the authors', and pins the commit of the weights."""
    config, commit = hub.download_first_file(
        repository, revision, [directory / CONFIG_FILE, directory / AUTHORS_CONFIG_FILE]
    )
    if config.name == CONFIG_FILE:
        hub.download_first_file(repository, commit, [directory / WEIGHTS_FILE])
        return read_model(config.parent)
    try:
        hub.download_matching_files(repository, commit, str(directory / f"*{CHECKPOINT_SUFFIX}"))
    except FileNotFoundError:  # offline, the client cannot list the repository, although the files may be cached
        if not list_checkpoints(config.parent):
            raise
    return read_checkpoint(config.parent)
