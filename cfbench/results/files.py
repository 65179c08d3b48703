"""Where result files lie."""

import re
from collections.abc import Sequence
from pathlib import Path

from cfbench.digests import digest
from cfbench.errors import UserError
from cfbench.results.schema import Setup, Summary
from cfbench.storage import file_name

SAMPLES_SUFFIX, PACKED_SUFFIX = ".samples.jsonl", ".samples.jsonl.gz"


def setup_id(task: str, setup: Setup) -> str:
    """Equal for results that may share a ranking."""
    return digest(task, setup.model_dump() | {"predictor": setup.model})[:8]


def setup_folder(output: Path, task: str, setup: Setup) -> Path:
    model = re.split(r"[/\\]", setup.predictor["name"].rstrip("/\\"))[-1]
    return output / task / f"{file_name(model)}-{setup_id(task, setup)}"


def summary_path(output: Path, summary: Summary) -> Path:
    return setup_folder(output, summary.task, summary.setup) / f"{file_name(summary.method)}.json"


def samples_path(summary: Path) -> Path:
    """A submitted result's is compressed."""
    plain, packed = summary.with_suffix(SAMPLES_SUFFIX), summary.with_suffix(PACKED_SUFFIX)
    return packed if packed.exists() and not plain.exists() else plain


def summary_files(paths: Sequence[Path]) -> list[Path]:
    """Each path is a summary file, or a folder with results at any depth."""
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} doesn't exist. Give the folder that 'cfbench evaluate --output' wrote.")
        if not (found := summaries_in(path) if path.is_dir() else [path]):
            raise UserError(f"There are no results in {path}. Make some with 'cfbench evaluate --output {path}'.")
        files += found
    return list({file.resolve(): file for file in files}.values())


def summaries_in(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.rglob("*.json")) if _is_summary(file)]


def _is_summary(path: Path) -> bool:
    if samples_path(path).exists():
        return True
    # A summary that has lost its samples must be reported, not passed over like other JSON files.
    with path.open("rb") as file:
        opening = file.read(512)
    return b'"format_version"' in opening and b'"method"' in opening
