"""The most that a user's data may have. docs/files.md lists them."""

FILE_BYTES = 2 * 10**9  # also once unpacked
WHOLE_FILE_BYTES = 200 * 10**6  # of one JSON value, or of a workbook's unpacked parts: they are held in memory
LINE_BYTES = 2**24
ROWS = 10**7
TEXT_CHARACTERS = 10**6
LABELS = 1000
