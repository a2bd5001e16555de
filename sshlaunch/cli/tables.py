"""Plain columns, which read the same in a terminal and in a pipe."""

from __future__ import annotations

from collections.abc import Sequence

from ..textfile import printable


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    from rich.cells import cell_len

    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in cells
    ]
