"""Which entries were repeated. The list lies beside the results, in a file that no submission may change."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from cfbench.core.digests import digest
from cfbench.core.errors import UserError, brief
from cfbench.core.files import write_atomically
from cfbench.results.files import setup_id
from cfbench.results.schema import Result

FILE_NAME = "repeated.json"
Marks = Mapping[str, int]  # by `mark_of`: the examples that were repeated


def mark_of(result: Result) -> str:
    """It holds the outcomes, so a mark doesn't outlive them."""
    summary = result.summary
    outcomes = digest({strategy: result.levels(strategy).tolist() for strategy in summary.results})
    return f"{summary.task} {setup_id(summary.task, summary.setup)} {summary.method} {outcomes}"


def read_marks(folders: Sequence[Path]) -> dict[str, int]:
    marks: dict[str, int] = {}
    for path in (folder / FILE_NAME for folder in folders if (folder / FILE_NAME).is_file()):
        try:
            marks |= {str(key): int(count) for key, count in json.loads(path.read_bytes()).items()}
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(f"Can't read {path} ({brief(error)}). Restore it from git.") from error
    return marks


def add_marks(folder: Path, marks: Marks) -> None:
    write_atomically(folder / FILE_NAME, json.dumps({**read_marks([folder]), **marks}, indent=1, sort_keys=True) + "\n")
