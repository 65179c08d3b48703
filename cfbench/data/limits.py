"""The most that a user's data may have. docs/files.md lists them."""

from pathlib import Path

from cfbench.errors import UserError

FILE_BYTES = 2 * 10**9  # also once unpacked
WHOLE_FILE_BYTES = 200 * 10**6  # of one JSON value, or of a workbook's unpacked parts: they are held in memory
LINE_BYTES = 2**24
ROWS = 10**7
TEXT_CHARACTERS = 10**6
LABELS = 1000


def too_many_rows(path: Path) -> UserError:
    return UserError(f"{path} has over {ROWS:,} rows, which is the limit. Give a random sample of them.")


def too_long_a_text() -> UserError:
    return UserError(f"The text has over {TEXT_CHARACTERS:,} characters, which is the limit. Shorten it.")
