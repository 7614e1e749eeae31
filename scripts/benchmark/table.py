"""The result of a case: one row of figures for each thing measured."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmark.measure import Figures


@dataclass(frozen=True)
class Table:
    title: str
    rows: dict[str, Figures]

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows.values() for column in row))
        cells = [["", *columns]]
        for name, row in self.rows.items():
            cells.append([name, *(rounded(row[column]) if column in row else "" for column in columns)])
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells]
        return "\n".join([self.title, "", *lines])


def rounded(figure: float) -> str:
    """Three significant digits, but every digit of a large count."""
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def medians(runs: Sequence[Figures]) -> Figures:
    return {column: statistics.median(run[column] for run in runs) for column in runs[0]}
