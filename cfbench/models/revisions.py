"""Revisions of hub models: parsing `repository@revision`, and finding the commits that hold the same model.

A commit that only edits the README is a new commit of the same model. Cached results stay stored under the commit that
produced them, and are found from every commit whose model files have the same content.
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
# On the hub, the vocabulary files of some tokenizers count as model files too.
_HUB_SUFFIXES = (*MODEL_SUFFIXES, ".codes", ".spm", ".tiktoken", ".tokenizer")
_NEVER_LOADED = ("training_args.bin", "trainer_state.json", "openvino_model.bin", "requirements.txt")
_unlisted: set[tuple[str, str]] = set()  # the commits that the hub could not list in this process
_pinned: dict[tuple[str, str], str] = {}  # the digests that suites state, by repository and commit


def split_revision(name: str) -> tuple[str, str | None]:
    """Split `owner/model@revision` into the repository and the revision (or None). A folder's name is never split."""
    repository, _, revision = name.partition("@")
    return (repository, revision) if revision and not Path(name).is_dir() else (name, None)


def content_digest(repository: str, commit: str) -> str | None:
    """Return a hash of the commit's model files.

    It comes from the hub's file listing or, failing that, from `pin_digest`. Without either, the result is None.
    """
    return _listed_digest(repository, commit) or _pinned.get((repository, commit))


def pin_digest(repository: str, commit: str, content: str) -> None:
    """Record the digest that a suite states for a commit, in case the hub can't list that commit."""
    _pinned[repository, commit] = content


def known_digests(repository: str, commit: str) -> set[str]:
    """Return the commit's stored and pinned digests, without contacting the hub.

    The two may differ, because a mirror may leave out some of a repository's files.
    """
    return set(filter(None, [_stored_digests(repository).get(commit), _pinned.get((repository, commit))]))


def _listed_digest(repository: str, commit: str) -> str | None:
    """Compute the digest from the hub's file listing, and store it so that the hub is asked only once.

    The listing includes each file's hash, so no weights are downloaded.
    """
    if stored := _stored_digests(repository).get(commit):
        return stored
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
    _store_digest(repository, commit, content := digest(used))
    return content


def _model_files(hashes: dict[str, str]) -> dict[str, str]:
    """Keep only the files that loading can read. transformers ignores .bin weights if there are safetensors."""
    has_safetensors = bool(hashes.keys() & {"model.safetensors", "model.safetensors.index.json"})
    return {
        name: blob
        for name, blob in hashes.items()
        if PurePosixPath(name).suffix in _HUB_SUFFIXES
        and name not in _NEVER_LOADED
        and not (has_safetensors and name.startswith("pytorch_model"))
    }


def equivalent_commits(repository: str, commit: str) -> list[str]:
    """Return the commit, followed by the others used on this machine that are known to have the same model files."""
    if not (content := content_digest(repository, commit)):
        return [commit]
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    used = {*_stored_digests(repository), *(path.name for path in snapshots.glob("*") if COMMIT.fullmatch(path.name))}
    return [commit, *(other for other in sorted(used - {commit}) if content_digest(repository, other) == content)]


def _store_digest(repository: str, commit: str, content: str) -> None:
    path = _digests_path(repository)
    ensure_writable(path.parent, OTHER_CACHE)
    with FileLock(path.with_suffix(".lock")):
        write_atomically(path, json.dumps({commit: content} | _stored_digests(repository), indent=1))


def _stored_digests(repository: str) -> dict[str, str]:
    with suppress(OSError, ValueError, TypeError):  # if the file is damaged, its digests are fetched again
        return dict(json.loads(_digests_path(repository).read_bytes()))
    return {}


def _digests_path(repository: str) -> Path:
    return cache_dir() / "revisions" / f"{file_name(repository)}-{digest(repository, length=8)}.json"
