"""Reading result files as an outsider would."""

import json
from pathlib import Path

import pytest


def read(folder, method):
    (path,) = Path(folder).rglob(f"{method}.json")
    rows = path.with_suffix(".samples.jsonl").read_text().splitlines()
    return json.loads(path.read_text()), [json.loads(row) for row in rows]


def outcomes(rows):
    return [
        (row["id"], name, step["selected"], step["fields"], pytest.approx(step["margin"], abs=1e-3))
        for row in rows
        for name, search in row["strategies"].items()
        for step in search["steps"]
    ]


def samples(folder):
    """Every samples file, byte for byte."""
    found = {path.name: path.read_bytes() for path in Path(folder).rglob("*.samples.jsonl")}
    assert found
    return found
