"""python -m benchmarks.kills"""

import random
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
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
        finish("cache clear --trained", folder)
        # Training in one process, whose weights are the same to the last bit each time.
        for _ in range(edge := kills // 7):
            _kill(command, folder, 1, lambda log: "Training a" in log, rng.uniform(0, 1))
        finish(f"train editor {options}", folder)
        # Each attempt gets a random time at work, short enough that the last still meets a running one.
        for kill in range(kills - 2 * edge):
            _kill(command, folder, 1 + kill % 3, lambda log: "Predictor:" in log, rng.uniform(0, seconds[2] / kills))
        for _ in range(edge):
            begun = time.time()
            _kill(command, folder, 1, partial(_is_writing, folder, begun), rng.uniform(0, 0.5))
        finish(command, folder)
        found[f"killed {kills} times in training, at work and while writing"] = _records(folder)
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


def _is_writing(folder: Path, since: float, _log: str) -> bool:
    return any(path.stat().st_mtime > since for path in folder.glob("results/*/*/*.jsonl"))


def _kill(command: str, folder: Path, processes: int, has_begun: Callable[[str], bool], seconds: float) -> None:
    """SIGKILL for every process, so many seconds after a stage has begun."""
    running = start(command, folder, processes)
    while running.poll() is None and not has_begun((folder / "log").read_text()):
        time.sleep(POLL_SECONDS)
    time.sleep(seconds)
    if running.poll() is not None:
        raise click.ClickException(
            f"The run ended before it was killed. Raise --limit.\n{(folder / 'log').read_text()}"
        )
    victims = [parent := psutil.Process(running.pid), *parent.children(recursive=True)]
    for victim in victims:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    running.wait()


if __name__ == "__main__":
    main()
