"""Writing files into a folder, without touching anybody else's."""

from collections.abc import Callable, Mapping
from pathlib import Path

from filelock import FileLock

from cfbench.errors import UserError
from cfbench.storage import write_atomically, written_atomically


def write_own_files(output: Path, files: Mapping[str, bytes], kind: str, is_stale: Callable[[str], bool]) -> list[Path]:
    """A hidden listing says which files a `kind` of command has written there. Those that are now stale go."""
    listing = output / f".cfbench-{kind}"
    with FileLock(output / f"{listing.name}.lock"):
        ours = set(listing.read_text("utf-8").splitlines()) if listing.exists() else set()
        if foreign := [name for name in files if name not in ours and (output / name).exists()]:
            raise UserError(
                f"{output / foreign[0]} exists and is not from a {kind}. Give another folder with --output."
            )
        stale = {name for name in ours - files.keys() if is_stale(name) and ".." not in Path(name).parts}
        for name in stale:
            (output / name).unlink(missing_ok=True)
        write_atomically(listing, (f"{name}\n" for name in sorted(ours - stale | files.keys())))
        for name, content in files.items():
            with written_atomically(output / name) as file:
                file.write(content)
    return [output / name for name in files]
