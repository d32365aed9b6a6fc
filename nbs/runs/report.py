"""How the worked runs read the result files and show tables."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from IPython.display import Markdown

RESULTS = Path(__file__).with_name("results")
NAMES = {"brisc": "BRISC", "busi": "BUSI", "idrid": "IDRiD"}


def read(name: str, part: str = "rows") -> dict[str, Any]:
    """The rows of a result file, or its `setup`."""
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))[part]


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Markdown:
    """A Markdown table, with floats to two places."""
    cells = [[f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    return Markdown("\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *cells]))


def ranged(row: dict[str, Any], name: str, scale: float = 1, places: int = 2) -> str:
    """A figure with its 95% interval."""
    value, low, high = (f"{scale * x:.{places}f}" for x in (row[name], *row[f"{name}_interval"]))
    return f"{value} ({low} to {high})"
