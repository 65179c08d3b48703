"""What a model's small files say about it. Reading them loads no model code."""

import hashlib
import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from cfbench.core.cache import Cache, CacheEntry
from cfbench.core.console import note
from cfbench.core.digests import digest
from cfbench.core.errors import UserError, brief, causes
from cfbench.models.revisions import (
    COMMIT,
    MODEL_SUFFIXES,
    content_digest,
    equivalent_commits,
    known_digests,
    split_revision,
)

if TYPE_CHECKING:
    pass

_trusted: ContextVar[frozenset[str]] = ContextVar("trusted", default=frozenset())
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
REMEMBERED_BYTES = 2**26  # a larger file's hash is kept for as long as the file system says that it is unchanged
SETTLED_SECONDS = 5  # within one tick of a coarse clock, a file could change again unseen
_substitutes: dict[str, str] = {}  # for a name whose commit the hub doesn't serve, a commit with the same files
MANIFEST_VERSION = 1
MANIFEST = "cfbench.json"


@contextmanager
def trusting(names: Iterable[str]) -> Iterator[None]:
    earlier = _trusted.get()
    _trusted.set(frozenset(names))
    try:
        yield
    finally:
        _trusted.set(earlier)


def is_trusted(name: str) -> bool:
    return name in _trusted.get()


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns each way in which a model can't be had into a clear message."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the HTTP client's, the hub's and the file formats' errors share no base class
        raise UserError(_why_not_loaded(name, error)) from error


def _why_not_loaded(name: str, error: Exception) -> str:
    chain, (repository, wanted) = causes(error), split_revision(name)
    if any(isinstance(cause, GatedRepoError) for cause in chain):
        return (
            f"The model {name} is gated. Accept its terms at https://huggingface.co/{repository}, "
            "then run 'hf auth login' or set HF_TOKEN."
        )
    if "trust_remote_code" in str(error):
        return f"{name} brings code of its own. Read it, and give --trust-remote-code; only a predictor's is ever run."
    if Path(name).is_dir():
        return f"Can't load the model in {name} ({brief(error)}). Save model and tokenizer there with save_pretrained."
    if wanted and any(isinstance(cause, RevisionNotFoundError) for cause in chain):
        return (
            f"The hub has no revision '{wanted}' of {repository}. Check the revision; "
            "if HF_ENDPOINT names a mirror, it may serve only the latest one."
        )
    if any(isinstance(cause, RepositoryNotFoundError | HFValidationError) for cause in chain):
        return f"'{name}' is neither a folder nor a model on the hub. Check the name; a private model needs HF_TOKEN."
    return f"Can't load {name} from the hub ({brief(error)}). Check the name and the connection, or give a folder."


def locate(name: str) -> tuple[str, str | None]:
    """The folder or repository to load, and the revision to ask for.

    Some mirrors serve only a model's latest commit. That one stands in for a pinned commit if it has the same files.
    """
    repository, wanted = split_revision(name)
    if not (wanted and COMMIT.fullmatch(wanted) and (digests := known_digests(repository, wanted))):
        return repository, wanted
    if name in _substitutes:
        return repository, _substitutes[name]
    try:
        _commit(repository, wanted)
    except (HfHubHTTPError, EntryNotFoundError):
        latest = _commit(repository, None)
        if content_digest(repository, latest) not in digests:
            raise UserError(
                f"Can't get {repository} at the pinned commit {wanted}, and its latest commit has other model files. "
                "Check the connection, or set HF_ENDPOINT to a hub that serves earlier commits."
            ) from None
        note(f"Can't get {repository} at commit {wanted[:8]}. Using {latest[:8]}, which has the same model files.")
        _substitutes[name] = latest
    return repository, _substitutes.get(name, wanted)


def may_run_own_code(name: str) -> bool:
    """Trust in a repository covers its revisions, such as the one that a trained adapter is put on."""
    return is_trusted(name) or is_trusted(split_revision(name)[0])


def _commit(repository: str, wanted: str | None) -> str:
    try:
        return Path(hf_hub_download(repository, CONFIG, revision=wanted)).parent.name
    except EntryNotFoundError:
        with suppress(EntryNotFoundError):
            return Path(hf_hub_download(repository, ADAPTER_CONFIG, revision=wanted)).parent.name
        raise


def _file(name: str, file_name: str) -> Path:
    if Path(name).is_dir():
        return Path(name, file_name)
    repository, wanted = locate(name)
    return Path(hf_hub_download(repository, file_name, revision=wanted))


def cached_file(name: str, file_name: str) -> Any:
    """What the hub's cache knows of a file: its path, a mark that it doesn't exist, or None."""
    repository, wanted = locate(name)
    return try_to_load_from_cache(repository, file_name, revision=wanted)


def adapter_config(name: str) -> dict[str, Any] | None:
    """A PEFT adapter's settings, or None where `name` is no adapter."""
    with reading(name):
        try:
            # Without a network, the hub's client would try for half a minute to fetch a file that it knows is absent.
            if not Path(name).is_dir() and cached_file(name, ADAPTER_CONFIG) is _CACHED_NO_EXIST:
                return None
            return json.loads(_file(name, ADAPTER_CONFIG).read_bytes())
        except (EntryNotFoundError, FileNotFoundError):
            return None


def model_config(name: str) -> dict[str, Any]:
    with reading(name):
        return dict(json.loads(_file(name, CONFIG).read_bytes()))


def is_causal(config: dict[str, Any]) -> bool:
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.get("architectures") or ())


def is_classifier(config: dict[str, Any]) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())


def revision(name: str) -> str:
    """The hub's commit, or a folder's hash. It needs no download of weights."""
    with reading(name):
        if Path(name).is_dir():
            return folder_digest(Path(name))
        repository, wanted = split_revision(name)
        return wanted if wanted and COMMIT.fullmatch(wanted) else _commit(repository, wanted)


def equivalent_revisions(name: str) -> list[str]:
    """The model's revision, and then the others under which the cache may hold work on the very same model files."""
    own = revision(name)
    return [own] if Path(name).is_dir() else equivalent_commits(split_revision(name)[0], own)


def folder_digest(folder: Path, without: str = "") -> str:
    paths = (path for path in folder.iterdir() if path.suffix in MODEL_SUFFIXES and path.name != without)
    return digest({path.name: file_hash(path) for path in paths if path.is_file()})


def file_hash(path: Path) -> str:
    status = path.stat()
    key = digest("file", str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    remembers = status.st_size > REMEMBERED_BYTES and time.time() - status.st_ctime > SETTLED_SECONDS
    if remembers and (known := Cache().get([key])):
        return known[key]
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if remembers:
        Cache().put([CacheEntry(key, "file hash", "", path.name, found)])
    return found


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """What cfbench wrote beside a model that it trained, or None."""
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_text(encoding="utf-8"))
        is_newer = manifest["format_version"] > MANIFEST_VERSION
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if is_newer:
        raise UserError(f"{folder} was written by a newer cfbench. Upgrade cfbench to use it.")
    return manifest
