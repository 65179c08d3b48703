"""What a model's small files say of it. Reading them loads no model code."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, HFValidationError, RepositoryNotFoundError

from cfbench.cache.work import Entry, Work
from cfbench.digests import digest
from cfbench.errors import UserError, brief, causes

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
REMEMBERED_BYTES = 2**26  # a larger file's hash is kept for as long as the file system says that it is unchanged
SETTLED_SECONDS = 5  # within one tick of a coarse clock, a file could change again unseen
_MODEL_FILES = (".safetensors", ".bin", ".json", ".txt", ".model", ".jinja", ".py")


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
    chain = causes(error)
    if any(isinstance(cause, GatedRepoError) for cause in chain):
        return (
            f"The model {name} is gated. Accept its terms at https://huggingface.co/{name}, "
            "then run 'hf auth login' or set HF_TOKEN."
        )
    if "trust_remote_code" in str(error):
        return f"{name} brings code of its own. Read it, and give --trust-remote-code; only a predictor's is ever run."
    if Path(name).is_dir():
        return f"Can't load the model in {name} ({brief(error)}). Save model and tokenizer there with save_pretrained."
    if any(isinstance(cause, RepositoryNotFoundError | HFValidationError) for cause in chain):
        return f"'{name}' is neither a folder nor a model on the hub. Check the name; a private model needs HF_TOKEN."
    return f"Can't load {name} from the hub ({brief(error)}). Check the name and the connection, or give a folder."


def _file(name: str, file_name: str) -> Path:
    return Path(name, file_name) if Path(name).is_dir() else Path(hf_hub_download(name, file_name))


def adapter_config(name: str) -> dict[str, Any] | None:
    """A PEFT adapter's settings, or None where `name` is no adapter."""
    with reading(name):
        try:
            # Without a network, the hub's client would try for half a minute to fetch a file that it knows is absent.
            if not Path(name).is_dir() and try_to_load_from_cache(name, ADAPTER_CONFIG) is _CACHED_NO_EXIST:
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
    """Changes with the model or adapter, and needs no download of weights: the hub's commit, or a folder's hash."""
    with reading(name):
        if Path(name).is_dir():
            return folder_digest(Path(name))
        try:
            return _file(name, CONFIG).parent.name
        except EntryNotFoundError:
            if not adapter_config(name):
                raise
            return _file(name, ADAPTER_CONFIG).parent.name


def folder_digest(folder: Path, without: str = "") -> str:
    paths = (path for path in folder.iterdir() if path.suffix in _MODEL_FILES and path.name != without)
    return digest({path.name: _file_hash(path) for path in paths if path.is_file()})


def _file_hash(path: Path) -> str:
    status = path.stat()
    key = digest("file", str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    remembers = status.st_size > REMEMBERED_BYTES and time.time() - status.st_ctime > SETTLED_SECONDS
    if remembers and (known := Work().get([key])):
        return known[key]
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if remembers:
        Work().put([Entry(key, "file hash", "", path.name, found)])
    return found
