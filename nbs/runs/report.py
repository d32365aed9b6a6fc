"""How the worked runs read the result files and show tables."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from IPython.display import Markdown

RESULTS = Path(__file__).with_name("results")
NAMES = {"brisc": "BRISC", "busi": "BUSI", "idrid": "IDRiD"}
SEGMENTED = {"brisc": "BRISC", "busi": "BUSI", "emidec": "EMIDEC"}  # the sets that have a whole segmenter


def read(name: str, part: str = "rows") -> dict[str, Any]:
    """The rows of a result file, or its `setup`."""
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))[part]


def methods(name: str) -> dict[str, Any]:
    """The rows of `compress` and of its rivals on one set's segmenter, by method."""
    rows = read("pipelines") | read("pipeline_rivals") | read("small_cnn")
    return {key.removeprefix(f"{name}/"): row for key, row in rows.items() if key.startswith(f"{name}/")}


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Markdown:
    """A Markdown table, with floats to two places."""
    cells = [[f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    return Markdown("\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *cells]))


def ranged(row: dict[str, Any], name: str, scale: float = 1, places: int = 2) -> str:
    """A figure with its 95% interval, if it has one. A figure that does not apply to `row` is left blank."""
    if name not in row:
        return ""
    value, *interval = (f"{scale * x:.{places}f}" for x in (row[name], *row.get(f"{name}_interval", ())))
    return f"{value} ({' to '.join(interval)})" if interval else value
