"""A small suite that ranks by drop, in the test's own folder."""

import json
from pathlib import Path

SUITE = "--suite own.yaml"
BOARD = Path("leaderboard/results")


def write_suite(*runs, **keys):
    suite = {"suite": "own", "version": 1, "limit": 6, "unit": "word", "metric": "drop", "strategies": ["erase"]}
    Path("own.yaml").write_text(json.dumps(suite | {"compact": True, "runs": runs} | keys))
