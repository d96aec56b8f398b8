"""Columns of cells as Arrow arrays."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sb3_softrl.datasets.spelling import spelled

Cells = Any
_SPACES = " \t\u00a0\ufeff"


def as_cells(column: Any) -> Cells:
    """Numbers, flags, dates and text keep their type. Anything else becomes text."""
    if isinstance(column, pa.ChunkedArray):
        if is_text(column) or pa.types.is_primitive(column.type):
            return column
        column = column.to_pylist()
    elif re.match(r"(?i)bool|u?int\d|float|str(ing)?$|(datetime|timedelta)64\[[mun]?s", column.dtype.name):
        cells = pa.array(column, from_pandas=True)
        return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])
    return pa.chunked_array([[spelled(cell) for cell in column]], pa.string())


def is_text(cells: Cells) -> bool:
    return cells.type in (pa.string(), pa.large_string())


def may_hold(cells: Cells, characters: str) -> bool:
    """Whether any of their bytes is there. This quick look spares most columns a slow pass."""
    texts, wanted = (part.buffers()[2].to_pybytes() for part in cells.chunks), characters.encode()
    return any(byte in text for text in texts for byte in wanted)


def trimmed(cells: Cells) -> Cells:
    return pc.utf8_trim(cells, _SPACES) if may_hold(cells, _SPACES) else cells


def with_points(cells: Cells) -> Cells:
    """Points in the place of commas, in a fraction of the time that ``replace_substring`` takes."""
    parts = []
    for part in cells.chunks:
        *layout, text = part.buffers()
        text = pa.py_buffer(text.to_pybytes().translate(bytes.maketrans(b",", b".")))
        parts.append(pa.Array.from_buffers(part.type, len(part), [*layout, text], offset=part.offset))
    return pa.chunked_array(parts, cells.type)


def matches(cells: Cells, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, rf"^\s*({pattern})\s*$").fill_null(False))


def equals(cells: Cells, text: str) -> np.ndarray:
    """Spaces around a cell do not count, and an absent cell equals the empty text."""
    if not is_text(cells):
        return np.asarray(cells.is_null()) & (not text)
    return np.asarray(pc.equal(trimmed(cells), text).fill_null(not text))


def distinct(cells: Cells) -> tuple[np.ndarray, Cells]:
    """Each row's position among the different cells, and those, in order of their first row."""
    encoded = pc.dictionary_encode(cells, null_encoding="encode").combine_chunks()
    return encoded.indices.to_numpy(), pa.chunked_array([encoded.dictionary])


def texts_of(cells: Cells) -> list[str]:
    # NumPy prints a float32 without the digits that a float64 would add.
    return [spelled(cell) for cell in (np.asarray(cells) if pa.types.is_floating(cells.type) else cells.to_pylist())]
