"""cfbench validate"""

from pathlib import Path

import click

from cfbench.cli import options
from cfbench.config.settings import Settings, parse_names
from cfbench.core.console import printable
from cfbench.core.errors import UserError, unknown
from cfbench.leaderboard.rules import ALL_SUITES, add_marks, check_suites, mark_of, require_untouched
from cfbench.run.validation import check_path


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--method", "methods", multiple=True, help="Only these methods, with any options that they need.")
@options.suite(None, f"Hold results to this suite's rules, or with '{ALL_SUITES}' each to its own.")
@click.option("--against", type=options.FOLDER, help="An earlier copy of this board, which must be unchanged in it.")
@click.option("--rerun", type=click.IntRange(min=1), help="Compute so many random examples of each result again.")
@click.option("--mark", is_flag=True, help="For maintainers: mark what --rerun has repeated on the board.")
@options.include_path
def validate(
    paths: tuple[Path, ...],
    methods: tuple[str, ...],
    suite: str | None,
    against: Path | None,
    rerun: int | None,
    mark: bool,
    include_paths: tuple[Path, ...],
) -> None:
    """Check method files (on tiny models), task and profile files, files of scores, and results."""
    choices = parse_names(methods)
    if (against or mark) and not (len(paths) == 1 and paths[0].is_dir()):
        raise UserError("--against and --mark are for a whole board. Give its one folder.")
    if mark and not rerun:
        raise UserError("--mark records what was repeated. Give --rerun N too.")
    if against:
        click.echo(f"Nothing of {against} has changed, and {len(require_untouched(paths[0], against))} files are new.")
    if not (suite or rerun):
        for line in (line for path in paths for line in check_path(path, choices, include_paths)):
            click.echo(printable(line))
        return
    checked, labels = check_suites(paths, suite or ALL_SUITES), {choice.label for choice in choices}
    known = {one.summary.method for _, results in checked for one in results.values()}
    for label in labels - known:
        raise unknown("entry", label, known)
    for own, results in checked:
        click.echo(f"{len(results)} results follow from their records, and are of the suite '{own.suite}'.")
        if rerun:
            from cfbench.leaderboard.running import repeat

            wanted = [one for one in results.values() if one.summary.method in labels or not labels]
            for result, count in repeat(own, wanted, rerun, Settings(include_paths=include_paths)):
                place = f"{result.summary.task} with {result.summary.setup.predictor['name']}"
                click.echo(printable(f"{result.summary.method} repeats on {count} examples of {place}."))
                if mark:
                    add_marks(paths[0], {mark_of(result): count})
