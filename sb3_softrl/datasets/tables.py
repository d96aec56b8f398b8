"""The columns of a table as numbers, flags, labels or times. Each is converted from all its rows."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sb3_softrl.common.extras import import_extra
from sb3_softrl.datasets.cells import (
    Cells,
    as_cells,
    distinct,
    equals,
    is_text,
    matches,
    may_hold,
    texts_of,
    trimmed,
    with_points,
)
from sb3_softrl.datasets.sources import open_table
from sb3_softrl.datasets.spelling import doubt_about, fractional, grouped, in_natural_order, number, plain, tidy

MOST_LABELS = 1000
_LISTS = (list, dict, np.ndarray, pa.ListScalar, pa.StructScalar)
_FLAGS = dict.fromkeys(["true", "t", "yes", "y"], 1) | dict.fromkeys(["false", "f", "no", "n"], 0)


class Table:
    """The rows under a header, less those that are empty or repeat it.

    :param names: The columns that will be read.
    :param decimal: The decimal mark. Without it a number can have no mark between its thousands.
    :param every_row: Leave out no row, unless it is a line of a file.
    """

    def __init__(self, source: Any, names: Collection[str], decimal: str | None, every_row: bool = False) -> None:
        if decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {decimal!r}")
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the table"
        header, self._all, self._separator = open_table(source, names)
        header, self._decimal = [tidy(str(name)) for name in header], decimal
        index, counts = {name: at for at, name in enumerate(header)}, Counter(header)
        self._cells = {}
        for name in names:
            self._check_name(key := tidy(name), counts)
            if isinstance(next(iter(column := self._all[index[key]]), None), _LISTS):
                raise ValueError(f"{self.name}: {name!r} holds a list in each cell; give each number its own column")
            self._cells[name] = self._all[index[key]] = as_cells(column)
        self._kept = np.ones(len(self._all[0]), bool)
        if self._separator or not every_row:
            self._kept &= ~(self._rows_of([""] * len(header)) | (len(header) > 1 and self._rows_of(header)))
        if not self._kept.any():
            raise ValueError(f"{self.name} has no rows under its header")
        if not self._kept.all():
            kept = pa.array(self._kept)
            self._cells = {name: cells.filter(kept) for name, cells in self._cells.items()}

    def close(self) -> None:
        """Arrow would keep the memory of the text, which NumPy cannot use."""
        del self._all, self._cells
        pa.default_memory_pool().release_unused()

    def _check_name(self, name: str, counts: Counter[str]) -> None:
        if counts[name] > 1:
            raise ValueError(f"{self.name} has {counts[name]} columns named {name!r}; rename one")
        if not counts[name]:
            close = get_close_matches(name.lower(), by_lower := {one.lower(): one for one in counts}, n=1)
            hint = f"did you mean {by_lower[close[0]]!r}?" if close else f"its header has {list(counts)}"
            raise ValueError(f"{self.name} has no column {name!r}; {hint}")

    def _rows_of(self, texts: list[str]) -> np.ndarray:
        same = equals(as_cells(self._all[0]), texts[0])
        for column, text in zip(self._all[1:], texts[1:], strict=True):
            if same.any():
                same[same] = equals(as_cells(column).filter(same), text)
        return same

    def require(self, name: str, valid: np.ndarray, rule: str) -> None:
        if not valid.all():
            row = int(valid.argmin())
            where = f"{self.name}, row {np.flatnonzero(self._kept)[row] + 1} under the header,"
            if not tidy(cell := texts_of(self._cells[name][row : row + 1])[0]):
                raise ValueError(f"{where} has a blank cell in {name!r}; fill it in, or remove the row")
            raise ValueError(f"{where} has {cell.strip()[:100]!r} in {name!r}, but {rule}")

    def _parsed(self, cells: Cells) -> np.ndarray:
        """NaN stands for a cell that is no number."""
        if not is_text(cells):
            return np.full(len(cells), np.nan) if pa.types.is_temporal(cells.type) else np.asarray(cells, np.float64)
        if self._decimal:
            thousands = (other := ".,".replace(self._decimal, "")) + " '’\u00a0\u202f"
            is_grouped = matches(cells, rf"{grouped(thousands)}([{self._decimal}]\d*)?")
            joined = pc.replace_substring_regex(cells, f"[{thousands}]", "")
            cells = pc.if_else(is_grouped, joined, pc.replace_substring(cells, other, "?"))
        cells = with_points(trimmed(cells)) if may_hold(cells, ", ") else cells
        with suppress(pa.ArrowInvalid):
            return np.asarray(cells.cast(pa.float64()))
        codes, found = distinct(cells)
        texts = [text.strip().lower() for text in texts_of(found)]
        are_flags = {"true", "false", ""}.issuperset(texts)
        return np.array([_FLAGS.get(text, np.nan) if are_flags else number(text) for text in texts], float)[codes]

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the table shows, also in columns that are not read."""
        marks = set("." if self._separator in (",", None) else "")
        texts = [cells for cells in self._all if isinstance(cells, pa.ChunkedArray) and is_text(cells)]
        return marks | {mark for mark in set(".,") - marks if any(_shows(cells, mark) for cells in texts)}

    def _checked(self, name: str, values: np.ndarray, advice: str = "") -> np.ndarray:
        way = "If it has marks between its thousands, pass decimal='.' or decimal=','"
        self.require(name, np.isfinite(values), f"it must be a finite number{advice}. {way}.")
        for mark, other in (".,", ",.") if is_text(cells := self._cells[name]) and not self._decimal else ():
            if self._marks != {mark} and may_hold(cells, mark) and (not _shows(cells, mark) or _shows(cells, other)):
                rule = f"its {mark!r} may mark decimals or thousands; pass decimal={mark!r} or decimal={other!r}"
                self.require(name, ~matches(cells, grouped(mark)), rule)
        return values

    def numbers(self, name: str) -> np.ndarray:
        return self._checked(name, self._parsed(self._cells[name]))

    def flags(self, name: str) -> np.ndarray:
        codes, found = distinct(self._cells[name])
        values = np.array([_FLAGS.get(text.lower(), number(text)) for text in map(plain, texts_of(found))])[codes]
        self.require(name, (values == 0) | (values == 1), "it must be true or false, yes or no, or 1 or 0")
        return values == 1

    def choices(self, name: str, labels: Sequence[str] | None) -> tuple[np.ndarray, list[str] | None]:
        """Numbers if most cells are, or else each row's position among the labels, and those."""
        cells = self._cells[name]
        # Labels repeat, so it is quicker to convert each of them once.
        codes, found = distinct(cells) if str(cells[0])[:1].isalpha() else (slice(None), cells)
        if labels is None and np.isnan(values := self._parsed(found)[codes]).mean() <= 0.5:
            return self._checked(name, values, ", as most cells there are, unless labels= lists them"), None
        if found is cells:
            codes, found = distinct(cells)
        if labels is None and len(found) > MOST_LABELS:
            raise ValueError(
                f"{self.name}: {name!r} holds {len(found):,} different labels, such as {texts_of(found[:1])[0]!r}, and "
                f"the limit is {MOST_LABELS:,}. Leave the column out, or turn it into numbers."
            )
        tidied = np.array([tidy(text) for text in texts_of(found)], object)
        self.require(name, (tidied != "")[codes], "")
        if labels is None:
            labels = in_natural_order(set(tidied))
            if doubt := doubt_about(labels):
                self.require(name, (tidied != doubt[0])[codes], f"{doubt[1]}, or list it in labels=")
        # Of listed labels that look alike, a cell is the one that it spells exactly.
        position = {key: at for spell in (plain, str) for at, key in enumerate(map(spell, labels))}
        values = np.array([position.get(text.strip(), position.get(plain(text), -1)) for text in texts_of(found)])
        self.require(name, (values >= 0)[codes], f"it must be one of the labels {list(labels)}")
        return values[codes], list(labels)

    def ids(self, names: Sequence[str]) -> np.ndarray:
        """A number for each combination of these columns' cells, counted in order of its first row."""
        codes, found = distinct(self._cells[name := names[0]])
        if is_text(found) and pc.any(pc.match_substring_regex(found, r"^ | $|  |[^ -~]|\.0")).as_py():
            merged, found = distinct(pa.chunked_array([[plain(text) for text in texts_of(found)]]))
            codes = merged[codes]
        self.require(name, ~equals(found, "")[codes], "")
        if len(names) > 1:
            codes, _ = distinct(pa.chunked_array([self.ids(names[1:]).astype(np.int64) * len(found) + codes]))
        return codes

    def times(self, name: str, time_format: str | None) -> np.ndarray:
        """Numbers, or dates, which are in UTC if they have offsets."""
        if pa.types.is_temporal((cells := self._cells[name]).type) and not pa.types.is_time(cells.type):
            self.require(name, ~equals(cells, ""), "")
            return np.asarray(cells)
        if not time_format and np.isfinite(self._parsed(cells[:1])[0]):
            return self.numbers(name)
        texts = trimmed(cells) if is_text(cells) else pa.array(texts_of(cells))
        if not time_format:
            with suppress(pa.ArrowInvalid):  # Arrow is ten times quicker, but takes only the plainest ISO dates.
                return np.asarray(texts.fill_null("").cast(pa.timestamp("us")))
            texts = pc.replace_substring(texts, " UTC", "Z")
            offsets = matches(texts, r".*:\d\d(\.\d*)? ?(Z|[-+][\d:]+)")
            self.require(name, offsets == offsets[0], "only some times have a UTC offset; give each its own")
        to_datetime = import_extra("pandas", "data").to_datetime
        dates = to_datetime(texts.to_pandas(), format=time_format or "ISO8601", utc=True, errors="coerce")
        rule = (
            "it must be a number, or a date such as 2024-12-31 18:00. For other dates pass their form, such as "
            "time_format='%d/%m/%y' or time_format='%m/%d/%Y %I:%M %p'."
        )
        self.require(name, dates.notna().to_numpy(), f"time_format is {time_format!r}" if time_format else rule)
        return np.asarray(dates.dt.tz_localize(None))


def _shows(cells: Cells, mark: str) -> bool:
    return may_hold(cells, mark) and any(matches(part, fractional(mark)).any() for part in (cells[:100], cells))
