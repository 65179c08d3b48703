"""Fetching a publisher's file into the cache, whole or not at all."""

import shutil
import urllib.request
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock

from cfbench.console import note
from cfbench.digests import digest
from cfbench.errors import UserError, brief, is_full_disk
from cfbench.storage import OTHER_CACHE, cache_dir, ensure_writable, file_name, written_atomically

TIMEOUT_SECONDS = 60
_WEB_PAGE = (b"<!doctype html", b"<html")


def downloaded(url: str, other_way: str) -> Path:
    path = cache_dir() / "data" / f"{digest(url, length=8)}-{file_name(Path(urlsplit(url).path).name)}"
    if path.is_file():
        return path
    ensure_writable(path.parent, OTHER_CACHE)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.is_file():
            note(f"Downloading {url} to {path}")
            try:
                _fetch(url, path)
            except (OSError, HTTPException, ValueError) as error:
                if is_full_disk(error):
                    raise
                raise UserError(f"Can't download {url} ({brief(error)}). Try again. {other_way}") from error
    return path


def _fetch(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, written_atomically(path) as file:
        # Whatever is kept here is read on every later run, so a login or error page must not be.
        if not (start := response.read(256)):
            raise ValueError("the server sent nothing")
        if response.headers.get_content_type() == "text/html" or start.lstrip().lower().startswith(_WEB_PAGE):
            raise ValueError("the server sent a web page")
        file.write(start)
        shutil.copyfileobj(response, file)
        if response.length:  # what the server had announced and never sent
            raise ValueError("the connection broke off")
