"""Giving every process the leader's copy of a trained model. Another machine's own would have other weights."""

import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from cfbench.execution.team import Team
from cfbench.storage import trained_dir
from cfbench.training.store import is_whole, read_manifest

CHUNK_BYTES = 2**26


def mirror(team: Team, folder: Path) -> Path:
    """This process's folder with the same files as the leader's `folder`. All processes call it together."""
    if team.size == 1:
        return folder
    files = team.share(team.leads and _files(folder))
    candidates = [trained_dir() / folder.name, trained_dir() / f"{folder.name}-copy-{files}"]
    own = folder if team.leads else next((one for one in candidates if _files(one) == files and is_whole(one)), None)
    if not own:  # a damaged copy goes now, while no process is yet writing a new one
        shutil.rmtree(candidates[1], ignore_errors=True)
    if all(team.share(team.gather(own is not None))):
        return own or folder
    if own:
        _send(team, folder, None)
        return own
    trained_dir().mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".partial", f"{folder.name}-", trained_dir()) as temporary:
        received = Path(temporary, "model")
        received.mkdir()
        _send(team, folder, received)
        with suppress(OSError):  # another process of this machine was first
            received.rename(candidates[1])
    return candidates[1]


def _files(folder: Path) -> str | None:
    return (read_manifest(folder) or {}).get("files")


def _send(team: Team, folder: Path, destination: Path | None) -> None:
    for name in team.share([path.name for path in folder.iterdir() if path.is_file()] if team.leads else []):
        with ExitStack() as stack:
            source = stack.enter_context((folder / name).open("rb")) if team.leads else None
            target = stack.enter_context((destination / name).open("wb")) if destination else None
            while chunk := team.share(source.read(CHUNK_BYTES) if source else b""):
                if target:
                    target.write(chunk)
