"""What `cfbench detect` writes. docs/detection.md describes each key."""

import json
import statistics
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import BaseModel, Field, computed_field

from cfbench.core.errors import UserError
from cfbench.core.files import write_atomically
from cfbench.results.files import set_aside, setup_folder
from cfbench.results.schema import Setup

FORMAT_VERSION = 1
REFERENCE = "reference"


class Protocol(BaseModel):
    repeats: int
    most_trees: int


class DetectionRow(BaseModel):
    name: str
    kind: str
    accuracies: list[float] = Field(min_length=1)  # one for each repeat, as are the trees
    trees: list[int]
    unchanged: float
    identity: dict[str, Any]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def mean(self) -> float:
        return statistics.fmean(self.accuracies)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def deviation(self) -> float:
        return statistics.stdev(self.accuracies) if len(self.accuracies) > 1 else 0.0


class Detection(BaseModel):
    detection_format_version: int = FORMAT_VERSION
    task: str
    pairs: int
    protocol: Protocol
    setup: Setup
    environment: dict[str, Any]
    rows: list[DetectionRow] = []


def save_detection(output: Path, result: Detection) -> Path:
    """With the other rows that an earlier run of this set-up left there."""
    protocol = result.protocol
    path = setup_folder(output, result.task, result.setup) / f"detection-{protocol.repeats}x{protocol.most_trees}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".lock")):
        earlier = _earlier_rows(path)
        rows = {(row.kind, row.name): row for row in [*earlier, *result.rows]}
        if changed := [row.name for row in earlier if row.accuracies != rows[row.kind, row.name].accuracies]:
            set_aside(path, f"has other figures for {changed[0]}")
        write_atomically(path, result.model_copy(update={"rows": list(rows.values())}).model_dump_json(indent=2) + "\n")
    return path


def _earlier_rows(path: Path) -> list[DetectionRow]:
    if not path.exists():
        return []
    try:
        content = json.loads(path.read_bytes())
        if content["detection_format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer cfbench. Upgrade cfbench, or give another --output.")
        return Detection.model_validate(content).rows
    except (ValueError, KeyError, TypeError):
        set_aside(path, "could not be read")
        return []
