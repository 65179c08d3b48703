"""Measure the time and memory of building the leaderboard's site. Run it as `python -m benchmarks.site`."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.commands import finish
from benchmarks.showing import megabytes, print_table
from cfbench.leaderboard.suites import BOARD
from cfbench.results.files import PACKED_SUFFIX, summaries_in


@click.command()
@click.option("--methods", default=500, show_default=True)
@click.option("--tasks", default=30, show_default=True)
@click.option("--keep", type=click.Path(path_type=Path), help="Keep the large site in this folder.")
def main(methods: int, tasks: int, keep: Path | None) -> None:
    """Build the project's leaderboard, and a large one from copies of its results under other names."""
    real = summaries_in(BOARD / "submission")
    real = [path for path in real if path.parent == real[0].parent]
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for task in range(tasks):
            (task_folder := folder / "large" / f"task{task}").mkdir(parents=True)
            for number in range(methods):
                is_baseline = number == 0
                source = real[0].with_name("random.json") if is_baseline else real[(number + task // 10) % len(real)]
                name = "random" if is_baseline else f"method{number}"
                summary = json.loads(source.read_bytes()) | {"task": f"task{task}", "method": name}
                (task_folder / f"{name}.json").write_text(json.dumps(summary))
                (task_folder / f"{name}{PACKED_SUFFIX}").symlink_to(source.with_suffix(PACKED_SUFFIX).resolve())
        rows: list[list[str]] = []
        for name, results in (
            ("The project's", BOARD.resolve()),
            (f"{methods} methods on {tasks} tasks", folder / "large"),
        ):
            output = keep.resolve() if keep and rows else folder / f"site{len(rows)}"
            done = finish(f"leaderboard {results} --output {output}", folder)
            largest = max(path.stat().st_size for path in output.rglob("*.html"))
            rows.append([name, f"{done.seconds:.1f}", megabytes(done.peak_bytes), megabytes(largest)])
    print_table("Building a leaderboard", ["board", "s", "peak memory", "largest page"], rows)


if __name__ == "__main__":
    main()
