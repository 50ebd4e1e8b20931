"""Markdown tables and units."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def format_seconds(seconds: float) -> str:
    """Return a time with two or three significant digits, in milliseconds below one second."""
    value, unit = (seconds, "s") if seconds >= 1 else (1e3 * seconds, "ms")
    decimal_count = 2 if value < 1 else 1 if value < 10 else 0
    return f"{value:,.{decimal_count}f} {unit}"


def format_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def format_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    return "\n".join(map(format_row, [header, ["---"] * len(header), *rows]))


def print_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Print each row as soon as it is computed."""
    print(f"\n{format_table(header, [])}", flush=True)
    for row in rows:
        print(format_row(row), flush=True)
