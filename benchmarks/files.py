"""Times the loading of very large and over-limit files under a memory cap. Run with `python -m benchmarks.files`."""

import csv
import gzip
import json
import resource
import subprocess
import sys
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.showing import print_table
from cfbench.core import limits
from cfbench.models.tiny import TEXTS

MEMORY_CAP = 2 * 2**30
_SAMPLE = """
import sys
from pathlib import Path
from cfbench import UserError
from cfbench.data.examples import load_sample
from cfbench.run.planning import load_task
from cfbench.config.settings import Settings
try:
    is_task = sys.argv[1].endswith(".yaml")
    options = {} if is_task else {"data": Path(sys.argv[1]), "model": sys.argv[2]}
    task, _ = load_task(sys.argv[1] if is_task else None, Settings(profile="quick", **options))
    print(f"{load_sample(task, 0, 200).usable:,} usable rows")
except UserError as error:
    print("Refused:", str(error).replace(str(Path(sys.argv[1]).parent), "")[:70])
"""


@click.command()
def main() -> None:
    """Sample 200 rows from a million, and refuse a file past each limit, all within 2 GiB of memory."""
    with TemporaryDirectory() as temporary:
        folder, rows = Path(temporary), []
        config = {"architectures": ["BertForSequenceClassification"], "id2label": {0: "negative", 1: "positive"}}
        (folder / "config.json").write_text(json.dumps(config))
        for path in _files(folder):
            started = time.perf_counter()
            done = subprocess.run(
                [sys.executable, "-c", _SAMPLE, str(path), temporary],
                capture_output=True,
                text=True,
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP)),
            )
            rows.append([path.name, f"{time.perf_counter() - started:.1f}", done.stdout.strip() or done.stderr[-200:]])
            path.unlink()
    print_table("Under a cap of 2 GiB", ["file", "s", "outcome"], rows)


def _files(folder: Path) -> Iterator[Path]:
    """Writes each test file just before it is needed, and yields its path."""
    with (path := folder / "million-rows.csv").open("w", newline="", encoding="utf-8") as file:
        rows = ([f"{TEXTS[i % len(TEXTS)]} {i}", i % 2] for i in range(10**6))
        csv.writer(file).writerows([["text", "label"], *rows])
    yield path
    with (path := folder / "too-large.csv").open("wb") as binary:
        binary.truncate(limits.FILE_BYTES + 1)
    yield path
    part = gzip.compress(b"A good film,1\n" * 10**6)
    (path := folder / "unpacks-too-large.csv.gz").write_bytes(gzip.compress(b"text,label\n") + part * 200)
    yield path
    with zipfile.ZipFile(path := folder / "unpacks-too-large.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/sharedStrings.xml", b" " * (limits.WHOLE_FILE_BYTES + 1))
    yield path
    aliases = "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12))
    merges = "".join(f"a{i}: &a{i} {{<<: [{f'*a{i - 1}, ' * 9}]}}\n" for i in range(1, 12))
    contents = {
        "too-large.json": "[" + "{}," * (limits.WHOLE_FILE_BYTES // 3) + "{}]",
        "one-long-line.csv": "text\n" + "word " * 10**8,
        "long-text.csv": "text\n" + "word " * limits.TEXT_CHARACTERS,
        "many-labels.csv": "text,label\n" + "".join(f"A film {i},{i}\n" for i in range(10**6)),
        "nested.yaml": "task: " + "[" * 400_000,
        "aliases.yaml": "a0: &a0 [1]\n" + aliases,
        "merges.yaml": "a0: &a0 {b: 1}\n" + merges,
    }
    for name, content in contents.items():
        (folder / name).write_text(content)
        yield folder / name


if __name__ == "__main__":
    main()
