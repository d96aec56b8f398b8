"""The header and the columns of a file, a DataFrame or a dict."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from sb3_softrl.datasets.csv_files import read_csv


def open_table(source: Any, names: Collection[str]) -> tuple[list[Any], list[Any], str | None]:
    """The header, the columns, and the separator if there is one."""
    if isinstance(source, str | os.PathLike):
        if not (path := Path(source).expanduser()).is_file():
            raise FileNotFoundError(f"{source} is not a file")
        if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
            raise ValueError(f"{source} is a spreadsheet: save it as CSV, or pass pandas.read_excel of it")
        try:
            if path.suffix.lower() not in (".parquet", ".pq"):
                return read_csv(path, names)
            with pyarrow.parquet.ParquetFile(path) as file:
                source = file.read()
        except ValueError as error:
            advice = "; save it as CSV in UTF-8" * isinstance(error, UnicodeError)
            raise ValueError(f"Cannot read {path}: {error}{advice}") from None
    if isinstance(source, list) and source and all(isinstance(row, Mapping) for row in source):
        source = {name: [row.get(name) for row in source] for name in source[0]}
    if isinstance(source, Mapping):
        source = {name: np.atleast_1d(values) for name, values in source.items()}
        if len({values.shape for values in source.values()}) != 1:
            raise ValueError(f"The columns differ in shape: { {name: one.shape for name, one in source.items()} }")
    elif not hasattr(source, "columns"):
        raise TypeError(f"table must be a path, a DataFrame or a dict of columns, got a {type(source).__name__}")
    if hasattr(source, "items"):
        return list(source), [column for _, column in source.items()], None
    return (table := pa.table(source)).column_names, table.columns, None
