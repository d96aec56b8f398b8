"""Write rows as CSV and as Markdown, so that a name in a cell stays text."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from sb3_softrl.experiments.errors import printable


def _csv_cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if re.match(r"\s*[-+=@]", text) else text


def csv_table(rows: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    keys = list(dict.fromkeys(key for row in rows for key in row))
    writer.writerows([keys] if rows else [])
    writer.writerows([_csv_cell(row.get(key)) for key in keys] for row in rows)
    return text.getvalue()


def markdown_text(text: str) -> str:
    """Escape Markdown's and HTML's marks. An underscore inside a word is not one."""
    text = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace("$", "&#36;")
    return re.sub(r"[\\`*\[\]|~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def markdown_table(rows: Sequence[dict[str, str]], text_columns: int) -> str:
    """Pad the cells, so that the table reads well in a terminal too. Numbers follow the text, aligned right."""
    lines = [list(rows[0]), *([markdown_text(cell) for cell in row.values()] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width - 1) + ("-" if i < text_columns else ":") for i, width in enumerate(widths)])
    padded = (
        [cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(line)]
        for line in lines
    )
    return "".join(f"| {' | '.join(line)} |\n" for line in padded)
