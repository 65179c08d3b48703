"""Findings as JSON and CSV."""

import csv
import io
import json
from typing import Any

from cfbench.analysis.rows import Findings, Row
from cfbench.console import printable

FORMAT_VERSION = 1
FORMULA_STARTS = ("=", "+", "-", "@")


def json_report(findings: Findings) -> str:
    return json.dumps({"report_format_version": FORMAT_VERSION, **findings}, indent=2, allow_nan=False) + "\n"


def csv_table(rows: list[Row]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _as_text(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a name that begins like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(FORMULA_STARTS) + printable(value)
