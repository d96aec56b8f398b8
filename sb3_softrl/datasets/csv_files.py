"""A CSV file as columns of text."""

import csv
import io
from collections.abc import Collection
from contextlib import suppress
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sb3_softrl.datasets.cells import Cells, equals, may_hold
from sb3_softrl.datasets.spelling import tidy

_MOST_TITLE_LINES = 1000


def read_csv(path: Path, names: Collection[str]) -> tuple[list[str], list[Cells], str]:
    """The header, which is the first row that has these names, the columns under it, and the separator."""
    with pa.input_stream(path) as stream:
        data = stream.read()
    lines = list(islice(_lines(data), _MOST_TITLE_LINES))
    header, separator, n_lines = _header([line.lstrip("\ufeff") for line in lines], set(map(tidy, names)))
    body = memoryview(data)[len("".join(lines[:n_lines]).encode()) :]
    keys, uneven, has_quotes = [str(index) for index in range(len(header))], {}, b'"' in data

    def set_aside(row: Any) -> str:
        uneven[row.number - 1] = next(_reader([row.text], separator))
        return "skip"

    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(body or b"\n"),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=2**20 + 2**14 * len(keys), column_names=keys),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=has_quotes,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        )
    except (pa.ArrowInvalid, csv.Error):
        _check_quotes(body, separator, len(header))  # This also says which byte is not UTF-8.
        raise
    columns = _with_rows(table, uneven).columns if uneven else table.columns
    if has_quotes:
        if any(may_hold(cells, "\r\n") for cells in columns):
            _check_quotes(body, separator, len(header))
        quoted = '^[ \ufeff]+"(.*)" *$'  # Arrow sees no quote after a space, or after the BOM of an appended file.
        columns = [pc.replace_substring_regex(one, quoted, r"\1") if may_hold(one, '"') else one for one in columns]
    for cells in columns[(width := _width(header)) :]:
        if not (blank := equals(cells, "")).all():
            raise ValueError(
                f"row {blank.argmin() + 1} under the header has more cells than the header; a cell that holds "
                f"{separator!r} needs quotes"
            )
    return header[:width], columns[:width], separator


def _lines(data: Any) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def _reader(lines: Any, separator: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _width(row: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(row) if cell), default=0)


def _header(lines: list[str], names: set[str]) -> tuple[list[str], str, int]:
    """With it come the separator that shows the names, and the number of lines up to its end."""
    best, found = (0, 0), None
    for start, separator in product(range(len(lines)), ",;\t|"):
        with suppress(csv.Error):  # A wrong separator can make one cell of a very long line.
            row = list(map(tidy, next(reader := _reader(islice(lines, start, None), separator))))
            if (score := (len(names.intersection(row)), _width(row))) > best:
                best, found = score, (row, separator, start + reader.line_num)
        if best >= (len(names), 2):  # A title may be the name of the one column that is read.
            break
    if found is None:
        raise ValueError("it is empty")
    return found


def _with_rows(table: Any, rows: dict[int, list[str]]) -> Any:
    """Put back the rows of another length than the header's. One more column shows those that are too long."""
    width, n_rows = table.num_columns, table.num_rows + len(rows)
    usual = max(width, np.median([width] * table.num_rows + [len(row) for row in rows.values() if row]))
    # Even with a blank cell at its end, a row that is longer than the others may have had a cell split.
    excess = ["".join(row if len(row) > usual else row[width:]) for row in rows.values()]
    columns = [[row[index] if index < len(row) else "" for row in rows.values()] for index in range(width)]
    both = [table, pa.table([*columns, excess], [*table.column_names, "excess"])]
    positions = np.append(np.delete(np.arange(n_rows), list(rows)), list(rows))
    return pa.concat_tables(both, promote_options="default").take(np.argsort(positions, kind="stable"))


def _check_quotes(body: memoryview, separator: str, width: int) -> None:
    """Arrow lets a stray quote swallow the rows up to the next one."""
    row, holds_rows = 0, {}
    try:
        for row, cells in enumerate(_reader(_lines(body), separator, strict=True), 1):
            if n_breaks := (text := separator.join(cells)).count("\n") or text.count("\r"):
                holds_rows[row] = text.count(separator) == (n_breaks + 1) * (width - 1)
    except csv.Error as error:
        problem = f"row {row + 1} under the header opens a quote that does not close at the end of its cell ({error})"
    else:
        # Two ditto marks make a valid cell of the rows between them.
        if not holds_rows or not all(holds_rows.values()):
            return
        problem = f"row {min(holds_rows)} under the header opens a quote that takes in whole rows"
    raise ValueError(f"{problem}; remove the quote, or close it")
