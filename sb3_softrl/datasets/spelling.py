"""What the text of a cell means."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_INVISIBLE = re.compile("[\0\u00ad\u200b\ufeff]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf(inity)?", re.IGNORECASE)
_MISSING = re.compile(r"#?n/?a|n\.a\.|null|nan|nat|<na>|\\n|#[a-z/0]+[!?]|[-–—.?]+", re.IGNORECASE)
_AMOUNT = re.compile(
    r"[-+(]?[$€£¥] ?[-+]?[\d.,]+\)?|[-+]?[\d., ]+[%$€£¥]|[-+(]?\d+([.,]\d+|[ ']\d{3})+[-)]?"
    r"|\d{1,4}([-/.])\d{1,2}\2\d{2,4}([ T].*)?"
)


def spelled(cell: Any) -> str:
    """A Python object as a file would hold it. A pandas Period stands for its start."""
    if isinstance(cell, str | bytes):
        return cell if isinstance(cell, str) else cell.decode(errors="backslashreplace")
    if isinstance(cell, bool | np.bool_):
        return str(cell).lower()
    text = str(getattr(cell, "start_time", cell))
    return "" if text in ("None", "nan", "NaT", "<NA>") else text


def tidy(text: str) -> str:
    """Texts that look the same become the same."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def plain(label: str) -> str:
    """``50.0`` is the label ``50``, ``0,5`` is ``0.5``, and ``True`` is ``true``."""
    label = re.sub(r"^(-?\d+),(?!\d{3}$)(\d+)$", r"\1.\2", tidy(label))
    return label.lower() if label.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0+$", r"\1", label)


def number(text: str) -> float:
    return float(text) if _NUMBER.fullmatch(text := text.strip().replace("−", "-")) else math.nan


def grouped(mark: str) -> str:
    """The pattern of a whole number with this mark between its thousands."""
    return rf"[-+−]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+"


def fractional(mark: str) -> str:
    """The pattern of a number in which this mark can only be the decimal one."""
    whole = rf"[\d{'.,'.replace(mark, '')}]{{4,}}|0|"
    return rf"[-+−]?(({whole})[{mark}]\d+|\d+[{mark}](\d\d?|\d{{4,}}|\d*[eE][-+]?\d+))"


def in_natural_order(labels: Iterable[str]) -> list[str]:
    """``W2`` comes before ``W10``."""
    return sorted(labels, key=lambda label: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), label), label))


def doubt_about(labels: Sequence[str]) -> tuple[str, str] | None:
    """A label that was probably not meant as one, and why."""
    seen: dict[str, str] = {}
    for label in labels:
        if _MISSING.fullmatch(label):
            return label, "that looks like a missing value; fill it in"
        if label.startswith("# "):
            return label, "that looks like a comment; remove the row"
        if _AMOUNT.fullmatch(label):
            return label, "that looks like an amount or a date; make it a plain number, pass decimal= for its marks"
        if (twin := seen.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)) != label:
            return twin, f"the column also holds {label!r}; spell them alike"
    return None
