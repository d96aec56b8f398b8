"""What the text of a table's cells says about their column."""

import re
from collections.abc import Iterable, Sequence

_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE)
_MISSING = re.compile(r"#?n/a|null|nan|<na>|#[a-z/0]+[!?]", re.IGNORECASE)
_AMOUNT = re.compile(r"[-+(]?[$€£¥]\s?[-+]?[\d.,]+\)?|[-+]?[\d.,]+\s?[%$€£¥]|\d{1,4}([-/.])\d{1,2}\1\d{2,4}([ T].*)?")


def are_numbers(cells: Sequence[str]) -> bool:
    return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= len(cells)


def could_be_thousands(cells: Sequence[str], mark: str) -> str | None:
    """A cell with this mark, if all that have it could have it between thousands."""
    marked, grouped = [cell for cell in cells if mark in cell], rf"[-+]?[1-9]\d{{0,2}}({re.escape(mark)}\d{{3}})+"
    return marked[0] if marked and all(re.fullmatch(grouped, cell) for cell in marked) else None


def in_natural_order(labels: Iterable[str]) -> list[str]:
    """``W2`` comes before ``W10``."""
    return sorted(labels, key=lambda label: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), label), label))


def doubt_about(labels: Sequence[str]) -> tuple[str, str] | None:
    """A label that was probably not meant as one, and why."""
    by_lower = {label.casefold(): label for label in labels}
    for label in labels:
        if _MISSING.fullmatch(label):
            return label, "that looks like a missing value; fill it in"
        if _AMOUNT.fullmatch(label):
            return label, "that looks like an amount or a date, and would be read as a label; make it a plain number"
        if (twin := by_lower[label.casefold()]) != label:
            return label, f"the column also holds {twin!r}; spell them alike"
    return None


def plain(label: str) -> str:
    """A whole number is the same label with and without its ``.0``."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label)
