"""The benchmarks' tables."""

from collections.abc import Sequence

import click


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """In Markdown, as the docs have them."""
    widths = [max(len(row[i]) for row in (header, *rows)) for i in range(len(header))]
    click.echo(f"\n{title}\n")
    for row in (header, ["-" * width for width in widths], *rows):
        click.echo(f"| {' | '.join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))} |")


def megabytes(count: float) -> str:
    return f"{count / 2**20:,.0f} MiB"
