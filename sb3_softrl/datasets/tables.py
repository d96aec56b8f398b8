"""Reading the columns of a CSV file, a Parquet file or a DataFrame, through DuckDB."""

import glob
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from sb3_softrl.common.extras import import_extra
from sb3_softrl.datasets.spelling import are_numbers, could_be_thousands, doubt_about, in_natural_order, plain

MOST_LABELS = 1000

# The header must be among this many rows, and they decide whether a column holds numbers or labels.
_FIRST_ROWS = 1000
# Trimming is slow, and few cells need it.
_TRIMMED = "CASE WHEN {0} = '' OR prefix({0}, ' ') OR suffix({0}, ' ') THEN nullif(trim({0}), '') ELSE {0} END"
# DuckDB downloads nothing, and keeps no copy of the file.
_SETTINGS = dict.fromkeys(
    ["autoinstall_known_extensions", "autoload_known_extensions", "enable_external_file_cache"], False
)


class Column(NamedTuple):
    """Numbers, or else each row's position in ``labels``."""

    values: np.ndarray
    labels: list[str] | None = None


class Table:
    """The rows under a header, less the empty ones.

    :param source: A path, a DataFrame, or a dict of columns.
    :param names: The columns that will be read. The header is the first row that has them.
    """

    def __init__(self, source: Any, names: Collection[str]) -> None:
        duckdb = import_extra("duckdb", "data")
        self._error, self._connection = duckdb.Error, duckdb.connect(config=_SETTINGS)
        self._connection.execute("SET enable_progress_bar = false")
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the table"
        with self._reading():
            self._rows, header = self._open(source)
            self._cells = ['"' + name.replace('"', '""') + '"' for name in self._rows.columns]
            self._texts = [_TRIMMED.format(f"{cell}::VARCHAR") for cell in self._cells]
            first = self._rows.limit(_FIRST_ROWS).project(", ".join(self._texts)).fetchall()
        self._skipped, self._is_text = 0, header is None
        if header is None:
            found = [len(set(row) & set(names)) for row in first]
            widths = [sum(cell is not None for cell in row) for row in first]
            if not any(widths):
                raise ValueError(f"{self.name} is empty")
            self._skipped = int(np.argmax(found if any(found) else widths)) + 1
            header = first[self._skipped - 1]
        self._header, self._first = list(header), first[self._skipped :]
        self._index = {name: self._find(name) for name in names}
        self._kept: np.ndarray | None = None

    def _open(self, source: Any) -> tuple[Any, Sequence[str] | None]:
        """The rows, and the header unless it is one of them."""
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser().resolve()
            if not path.is_file():
                raise FileNotFoundError(f"{source} is not a file")
            if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
                raise ValueError(f"{source} is a spreadsheet: save it as CSV, or pass pandas.read_excel of it")
            pattern = glob.escape(str(path))
            if path.suffix.lower() in (".parquet", ".pq"):
                rows = self._connection.read_parquet(pattern, hive_partitioning=False)
                return rows, rows.columns
            options: Any = {"header": False, "all_varchar": True, "hive_partitioning": False, "parallel": False}
            options |= {"null_padding": True, "strict_mode": False, "quotechar": '"', "escapechar": '"'}
            options |= {"sample_size": 2 * _FIRST_ROWS}
            # Given more memory, it would hold on to the parts of the file that it has read.
            self._connection.execute("SET memory_limit = '120MB'; SET temp_directory = ''")
            # One column more than the first rows have shows a later row that has too many cells.
            width = len(self._connection.read_csv(pattern, **options).columns) + 1
            return self._connection.read_csv(pattern, names=[f"c{index}" for index in range(width)], **options), None
        if isinstance(source, list) and source and all(isinstance(row, Mapping) for row in source):
            source = {name: [row.get(name) for row in source] for name in source[0]}
        if isinstance(source, Mapping):
            columns = {str(name): np.atleast_1d(values) for name, values in source.items()}
            if len({values.shape for values in columns.values()}) != 1:
                raise ValueError(f"The columns differ in shape: { {name: one.shape for name, one in columns.items()} }")
            source = {name: one.astype(object) if one.dtype.kind == "U" else one for name, one in columns.items()}
        elif not hasattr(source, "columns"):
            raise TypeError(f"table must be a path, a DataFrame or a dict of columns, got a {type(source).__name__}")
        self._connection.register("logs", source)
        names = source if isinstance(source, dict) else getattr(source, "column_names", None) or source.columns
        return self._connection.view("logs"), [str(name).strip() for name in names]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except self._error as error:
            cause = " ".join(str(error).partition("Possible")[0].split())
            raise ValueError(f"Cannot read {self.name}: {cause}") from None

    def _find(self, name: str) -> int:
        if self._header.count(name) > 1:
            raise ValueError(f"{self.name} has {self._header.count(name)} columns named {name!r}; rename one")
        if name not in self._header:
            present = [one for one in self._header if one]
            close = get_close_matches(name.lower(), by_lower := {one.lower(): one for one in present}, n=1)
            hint = f"did you mean {by_lower[close[0]]!r}?" if close else f"its header has {present}"
            raise ValueError(f"{self.name} has no column {name!r}; {hint}")
        if re.search(r"\]$|^(STRUCT|MAP)", str(self._rows.types[index := self._header.index(name)])):
            raise ValueError(f"{self.name}: {name!r} holds a list in each cell; give each number a column of its own")
        return index

    def _sample(self, name: str) -> list[str]:
        return [cell for row in self._first if (cell := row[self._index[name]]) is not None]

    def _has_decimal_commas(self, name: str) -> bool:
        cells = self._sample(name)
        return are_numbers(cells) and any("," in cell for cell in cells)

    def _holds_flags(self, name: str) -> bool:
        return {cell.lower() for cell in self._sample(name)} <= {"true", "false"}

    def _number(self, name: str, dtype: str = "DOUBLE") -> str:
        cell, commas = self._cells[self._index[name]], self._has_decimal_commas(name)
        for mark in ",." if any(map(self._has_decimal_commas, self._index)) else "":
            if doubtful := could_be_thousands(self._sample(name), mark):
                raise ValueError(
                    f"{self.name}: in {name!r}, the {mark!r} of {doubtful!r} may mark decimals or thousands. Save the "
                    "numbers with a decimal point, and no separator of thousands."
                )
        # Beside decimal commas a point would mark thousands, so it is made unreadable.
        text = f"translate({cell}, ',.', '.x')" if commas else cell
        return f"coalesce(TRY_CAST({text} AS {dtype}), 'nan')"

    def _flag(self, name: str) -> str:
        text = self._texts[self._index[name]]
        return f"coalesce(TRY_CAST({text} AS FLOAT), TRY_CAST({text} AS BOOLEAN)::FLOAT, 'nan')"

    def _key(self, name: str) -> str:
        """A number that stands for the cell's text."""
        return f"hash({self._texts[self._index[name]]})"

    def _keys(self, texts: Sequence[str | None]) -> list[int]:
        return [key for (key,) in self._connection.execute("SELECT hash(unnest(?::VARCHAR[]))", [texts]).fetchall()]

    def read(self, kinds: Mapping[str, str], labels: Mapping[str, Sequence[str]]) -> dict[str, Column]:
        """Read the columns in one pass, and refuse a cell that is blank or of another kind.

        :param kinds: For each column, ``"number"``, ``"flag"``, ``"id"``, ``"time"``, ``"choice"`` for numbers or
            labels, or ``"feature"`` for the same in single precision.
        :param labels: The labels of some columns, in order. Otherwise they are those found, sorted.
        """
        selected, textual = {}, []
        for name, kind in kinds.items():
            free = kind in ("choice", "feature") and name not in labels
            if kind == "flag" or (free and self._holds_flags(name) and self._sample(name)):
                selected[name] = self._flag(name)
            elif kind == "time" and not are_numbers(self._sample(name)):
                selected[name] = f"coalesce(epoch(TRY_CAST({self._texts[self._index[name]]} AS TIMESTAMP)), 'nan')"
            elif kind in ("number", "time") or (free and are_numbers(self._sample(name))):
                selected[name] = self._number(name, "FLOAT" if kind == "feature" else "DOUBLE")
            else:
                selected[name] = self._key(name)
                textual += [] if kind == "id" else [name]
        width = max(index for index, name in enumerate(self._header) if name) + 1
        checks = [f"coalesce({', '.join(self._texts)}) IS NOT NULL"]
        checks += [f"coalesce({', '.join([*self._texts[width:], 'NULL'])}) IS NOT NULL"]
        with self._reading():
            query = ", ".join(f"{one} AS c{number}" for number, one in enumerate([*checks, *selected.values()]))
            # A connection streams its result into the arrays, where a relation would first hold all of it.
            self._rows.create_view("cells")
            filled, overflowing, *arrays = self._connection.execute(f"SELECT {query} FROM cells").fetchnumpy().values()
        filled[: self._skipped] = False
        if not filled.any():
            raise ValueError(f"{self.name} has no rows under its header")
        rows: Any = slice(self._skipped, None)
        if not filled[rows].all():
            self._kept = rows = np.flatnonzero(filled)
        if self._is_text and overflowing[rows].any():
            raise ValueError(
                f"{self._where(int(overflowing[rows].argmax()))} has more cells than the header; a cell that holds the "
                "separator needs quotes"
            )
        columns = {name: Column(arrays.pop(0)[rows]) for name in selected}
        for name, (values, _) in columns.items():
            if values.dtype.kind == "u":
                self.require(name, values != self._keys([None])[0], "")
            elif kinds[name] == "flag":
                self.require(name, (values == 0) | (values == 1), "it must be true or false, yes or no, or 1 or 0")
            else:
                others = {"number": "", "time": ", or a date such as 2024-12-31"}
                advice = others.get(kinds[name], ", as most cells there are, unless labels= lists them")
                self.require(name, np.isfinite(values), f"it must be a finite number{advice}")
        return columns | {name: self._labelled(name, columns[name].values, labels.get(name)) for name in textual}

    def _labelled(self, name: str, keys: np.ndarray, labels: Sequence[str] | None) -> Column:
        present, index = np.unique(keys), self._index[name]
        if len(present) > max(MOST_LABELS, len(labels or ())):
            raise ValueError(
                f"{self.name}: {name!r} holds {len(present):,} different labels, such as {self._cell(name, 0)!r}, and "
                f"the limit is {MOST_LABELS:,}. Leave the column out, or turn it into numbers."
            )
        sample = sorted(set(self._sample(name)))
        text_of = dict(zip(self._keys(sample), sample, strict=True))
        if not text_of.keys() >= set(present.tolist()):  # The first rows usually show every label.
            with self._reading():
                text_of = dict(self._rows.project(f"{self._key(name)}, {self._texts[index]}").distinct().fetchall())
        found = [text_of[key].strip() for key in present.tolist()]
        if labels is None:
            labels = in_natural_order(set(found))
            if doubt := doubt_about(labels):
                self.require(name, keys != present[found.index(doubt[0])], f"{doubt[1]}, or list it in labels=")
        position = {plain(label): number for number, label in enumerate(labels)}
        codes = np.array([position.get(plain(label), -1) for label in found])[np.searchsorted(present, keys)]
        self.require(name, codes >= 0, f"it must be one of the labels {list(labels)}")
        return Column(codes, list(labels))

    def _position(self, row: int) -> int:
        return row + self._skipped if self._kept is None else int(self._kept[row])

    def _where(self, row: int) -> str:
        return f"{self.name}, row {self._position(row) - self._skipped + 1} under the header,"

    def _cell(self, name: str, row: int) -> str | None:
        return self._rows.limit(1, self._position(row)).project(self._texts[self._index[name]]).fetchall()[0][0]

    def require(self, name: str, valid: np.ndarray, rule: str) -> None:
        if not valid.all():
            self.refuse(name, int(valid.argmin()), rule)

    def refuse(self, name: str, row: int, rule: str) -> NoReturn:
        if (cell := self._cell(name, row)) is None:
            raise ValueError(f"{self._where(row)} has a blank cell in {name!r}; fill it in, or remove the row")
        raise ValueError(f"{self._where(row)} has {cell!r} in {name!r}, but {rule}")
