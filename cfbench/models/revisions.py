"""Revisions of hub models: names that ask for one, and which commits hold the same model.

A commit that only edits the README is a new commit of the same model. Cached work stays filed under the commit that it
was done with, and is found from every commit whose model files have the same content.
"""

import json
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

from filelock import FileLock
from huggingface_hub import HfApi, constants

from cfbench.core.digests import digest
from cfbench.core.files import OTHER_CACHE, cache_dir, ensure_writable, file_name, write_atomically

MODEL_SUFFIXES = (".safetensors", ".bin", ".json", ".txt", ".model", ".jinja", ".py")
COMMIT = re.compile("[0-9a-f]{40}")
# Beside those suffixes, the vocabulary files of some tokenizers.
_HUB_SUFFIXES = (*MODEL_SUFFIXES, ".codes", ".spm", ".tiktoken", ".tokenizer")
_NEVER_LOADED = ("training_args.bin", "trainer_state.json", "openvino_model.bin", "requirements.txt")
_unlisted: set[tuple[str, str]] = set()  # the commits that the hub could not list in this process
_pinned: dict[tuple[str, str], str] = {}  # the digests that suites state, by repository and commit


def split_revision(name: str) -> tuple[str, str | None]:
    """The repository and the revision in `owner/model@revision`. A folder's name is never split."""
    repository, _, revision = name.partition("@")
    return (repository, revision) if revision and not Path(name).is_dir() else (name, None)


def content_digest(repository: str, commit: str) -> str | None:
    """A hash of the commit's model files: from the hub's listing, else as a suite states it, else None."""
    return _listed_digest(repository, commit) or _pinned.get((repository, commit))


def pin_digest(repository: str, commit: str, content: str) -> None:
    """State the digest of a commit, for a hub that can't list it."""
    _pinned[repository, commit] = content


def known_digests(repository: str, commit: str) -> set[str]:
    """Without asking the hub. There may be two, since a mirror may leave out some of a repository's files."""
    return set(filter(None, [_stored_digests(repository).get(commit), _pinned.get((repository, commit))]))


def _listed_digest(repository: str, commit: str) -> str | None:
    """The listing has each file's hash, so no weights are downloaded. It is asked for once, and then stored."""
    if known := _stored_digests(repository).get(commit):
        return known
    if (repository, commit) in _unlisted:
        return None
    try:
        listing = HfApi().list_repo_tree(repository, revision=commit)
        hashes = {entry.path: entry.blob_id for entry in listing if hasattr(entry, "blob_id")}
    except Exception:  # the HTTP client's and the hub's errors share no base class
        _unlisted.add((repository, commit))
        return None
    if not (used := _model_files(hashes)) or not all(used.values()):
        return None
    _store_digest(repository, commit, found := digest(used))
    return found


def _model_files(hashes: dict[str, str]) -> dict[str, str]:
    """Those that loading can read: transformers ignores .bin weights where there are safetensors."""
    has_safetensors = bool(hashes.keys() & {"model.safetensors", "model.safetensors.index.json"})
    return {
        name: blob
        for name, blob in hashes.items()
        if PurePosixPath(name).suffix in _HUB_SUFFIXES
        and name not in _NEVER_LOADED
        and not (has_safetensors and name.startswith("pytorch_model"))
    }


def equivalent_commits(repository: str, commit: str) -> list[str]:
    """The commit, and then the others that were used on this machine and are known to have the same model files."""
    if not (own := content_digest(repository, commit)):
        return [commit]
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    used = {*_stored_digests(repository), *(path.name for path in snapshots.glob("*") if COMMIT.fullmatch(path.name))}
    return [commit, *(other for other in sorted(used - {commit}) if content_digest(repository, other) == own)]


def _store_digest(repository: str, commit: str, content: str) -> None:
    path = _digests_path(repository)
    ensure_writable(path.parent, OTHER_CACHE)
    with FileLock(path.with_suffix(".lock")):
        write_atomically(path, json.dumps({commit: content} | _stored_digests(repository), indent=1))


def _stored_digests(repository: str) -> dict[str, str]:
    with suppress(OSError, ValueError, TypeError):  # what a damaged file held is asked for again
        return dict(json.loads(_digests_path(repository).read_bytes()))
    return {}


def _digests_path(repository: str) -> Path:
    return cache_dir() / "revisions" / f"{file_name(repository)}-{digest(repository, length=8)}.json"
