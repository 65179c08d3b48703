"""python -m benchmarks.kills"""

import random
import shutil
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import psutil

from benchmarks.commands import finish, start, write_large_task
from benchmarks.random_models import tiny_profile
from benchmarks.showing import print_table

POLL_SECONDS = 0.02


@click.command()
@click.option("--kills", default=20, show_default=True)
@click.option("--limit", default=150, show_default=True, help="Examples.")
def main(kills: int, limit: int) -> None:
    """Check that a run ends with the same records in 1, 2 and 3 processes, and when it is killed again and again."""
    rng = random.Random(0)
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        options = f"--task {write_large_task(folder, limit)} --profile {tiny_profile(folder)} --device cpu"
        finish(f"train editor {options}", folder)
        command = f"evaluate {options} --method all --limit {limit}"
        found, seconds = {}, {}
        for processes in (1, 2, 3):
            _begin_anew(folder)
            seconds[processes] = finish(command, folder, processes).seconds
            found[f"{processes} processes, {seconds[processes]:.0f} s"] = _records(folder)
        _begin_anew(folder)
        # Each attempt gets a random time at work, short enough that the last kill still meets a running one.
        for kill in range(kills):
            if not _kill_at_work(command, folder, 1 + kill % 3, rng.uniform(0, 1.2 * seconds[2] / kills)):
                raise click.ClickException(f"The run ended before kill {kill + 1}. Raise --limit.")
        finish(command, folder)
        found[f"killed {kills} times, in 1, 2 and 3 processes by turns"] = _records(folder)
    first = next(iter(found.values()))
    rows = [[name, f"{len(own):,}", "yes" if own == first else "NO"] for name, own in found.items()]
    print_table("All methods under all strategies, on tiny models", ["run", "records", "the same bytes"], rows)
    if any(own != first for own in found.values()):
        raise click.ClickException("The records differ.")


def _begin_anew(folder: Path) -> None:
    finish("cache clear", folder)
    shutil.rmtree(folder / "results", ignore_errors=True)


def _records(folder: Path) -> list[bytes]:
    return [line for path in sorted(folder.rglob("*.samples.jsonl")) for line in path.read_bytes().splitlines()]


def _kill_at_work(command: str, folder: Path, processes: int, seconds: float) -> bool:
    """SIGKILL for every process, so many seconds after the run has begun to work. False if it was over by then."""
    running = start(command, folder, processes)
    while running.poll() is None and "Accuracy" not in (folder / "log").read_text():
        time.sleep(POLL_SECONDS)
    time.sleep(seconds)
    if running.poll() is not None:
        return False
    victims = [parent := psutil.Process(running.pid), *parent.children(recursive=True)]
    for victim in victims:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    running.wait()
    return True


if __name__ == "__main__":
    main()
