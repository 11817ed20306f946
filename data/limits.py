"""Sizes above real use. Input past them is refused before it is read."""

from qpnet.errors import require

MAX_PIXELS = 80_000_000
MAX_ROWS = 10_000_000
MAX_COLUMNS = 25_000
MAX_CELLS = 250_000_000
MAX_CLASSES = 1_000


def check_pixels(width: int, height: int) -> None:
    require(
        width * height <= MAX_PIXELS,
        f"{width:,} × {height:,} pixels, more than the limit of {MAX_PIXELS:,}; shrink it or cut it into tiles",
    )


def check_table(path: str, rows: int, columns: int) -> None:
    for count, limit, unit in (
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (rows * columns, MAX_CELLS, "cells"),
    ):
        require(count <= limit, f"{path} has {count:,} {unit}, more than the limit of {limit:,}. Use a part of it.")
