"""A log as named columns, from a CSV, Parquet or `.npz` file, a DataFrame or a dict of arrays."""

import os
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lit_rl.envs.spaces.nesting import name_of
from lit_rl.utils.errors import InputError, first_line, suggestion
from lit_rl.utils.extras import import_extra, require_extra

SUFFIXES = (".csv", ".parquet", ".npz")


@dataclass(frozen=True)
class CsvFormat:
    """How a CSV file is written. These are arguments of `pandas.read_csv`.

    Args:
        sep: The character between two cells.
        decimal: The decimal mark.
        encoding: That of the text.
        skiprows: Lines above the header, such as a title.
    """

    sep: str = ","
    decimal: str = "."
    encoding: str = "utf-8"
    skiprows: int = 0


def is_table(source: Any) -> bool:
    """A Minari id has no suffix."""
    if isinstance(source, str | os.PathLike):
        return not isinstance(source, str) or Path(source).suffix[1:].isalpha()
    return isinstance(source, Mapping) or hasattr(source, "to_parquet")


class Table:
    """Arrays with one row for each step. Errors count rows as a spreadsheet or an index does."""

    def __init__(self, source: Any, csv: CsvFormat) -> None:
        self._is_csv, first_row = False, 0
        if isinstance(source, str | os.PathLike):
            self._is_csv = Path(source).suffix.lower() == ".csv"
            source, first_row = (
                _read(Path(source).expanduser(), csv),
                (2 + csv.skiprows) * self._is_csv,
            )
        if isinstance(source, Mapping):
            self.columns = _flat(source, ())
            counts = [len(x) for x in self.columns.values() if x.ndim]
            self.rows = np.arange(max(counts, key=counts.count, default=0))
        else:
            named = [x for x in source.index.names if x is not None and x not in source]
            frame = source.reset_index(named) if named else source
            self.rows = np.flatnonzero(frame.notna().any(axis=1))  # a spreadsheet adds empty ones
            frame, self.rows = frame.iloc[self.rows].infer_objects(), self.rows + first_row
            self.columns = {str(name).strip(): x.to_numpy() for name, x in frame.items()}
        if not len(self.rows):
            raise InputError("it has no rows")
        self._decimal = csv.decimal

    def column(self, name: str) -> np.ndarray:
        if name not in self.columns:
            raise InputError(
                f"it has no column {name}.{suggestion(name, self.columns) or self.listing()}"
            )
        if self._is_csv and f"{name}.1" in self.columns and f"{name}.0" not in self.columns:
            raise InputError(f"two of its columns are called {name}")  # as pandas renames them
        if (values := self.columns[name]).shape[:1] != self.rows.shape:
            found = len(values) if values.ndim else "no"
            raise InputError(f"{name} has {found} rows, but others have {len(self.rows):,}")
        return values

    def numbers(self, name: str) -> np.ndarray:
        """A column that has a finite number, or an array of them, in every row."""
        values = given = self.column(name)
        if values.dtype.kind == "O" and np.ndim(values[0]):  # a cell holds a list
            self.refuse(
                np.array([np.shape(x) != np.shape(values[0]) for x in values]),
                name,
                "has another shape",
            )
            values = np.stack(list(values)).astype(float)
        elif values.dtype.kind in "OUS":
            pandas = import_extra("pandas", "datasets")
            cells = pandas.Series(values, dtype=object)
            self.refuse(cells.isna().to_numpy(), name, "is missing")
            if self._is_csv:  # one bad cell makes text of them all
                # Beside another decimal mark, a point groups thousands, and must not parse.
                cells = cells.astype(str).str.translate({ord("."): ",", ord(self._decimal): "."})
            values = pandas.to_numeric(cells, errors="coerce").to_numpy(float)
            hint = " Check data.csv.decimal, and write no marks between thousands." * self._is_csv
            for row in np.flatnonzero(np.isnan(values))[:1]:
                cell = f"{given[row]!r:.40}, which is not a number."
                self.refuse(np.isnan(values), name, f"is {cell}{hint}")
        elif values.dtype.kind not in "biuf":
            raise InputError(f"the column {name} holds {values.dtype}, and not numbers")
        if values.dtype.kind == "f":
            by_row = values.reshape(len(values), -1)
            self.refuse(np.isnan(by_row).any(1), name, "is missing")
            self.refuse(np.isinf(by_row).any(1), name, "is infinite")
        return values

    def flags(self, name: str) -> np.ndarray:
        values = self.numbers(name).reshape(len(self.rows), -1)
        self.refuse(
            ((values != 0) & (values != 1)).any(1), name, "must be true or false, or 1 or 0"
        )
        return values.astype(bool)

    def refuse(self, is_bad: np.ndarray, name: str, fault: str) -> None:
        if is_bad.any():
            raise InputError(f"row {self.rows[is_bad.argmax()]}, column {name}: the value {fault}")

    def listing(self) -> str:
        listed = f" Its columns are {', '.join(self.columns)!r:.200}."
        if self._is_csv and len([x for x in self.columns if not x.startswith("Unnamed:")]) < 2:
            return f"{listed} If the header is not that, set data.csv.sep or data.csv.skiprows."
        return listed


def _read(path: Path, csv: CsvFormat) -> Any:
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise InputError(
            f"a log's name must end in {' or '.join(SUFFIXES)}. Save it as one of those."
        )
    try:
        if suffix == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                return dict(arrays)
        with require_extra("datasets"):
            import pandas

            if suffix == ".parquet":
                import_extra("pyarrow", "datasets")
                return pandas.read_parquet(path)
        # Blank lines are kept, so that rows have the numbers that a spreadsheet shows.
        exact = {"skip_blank_lines": False, "index_col": False, "low_memory": False}
        # pandas would only warn as it drops the cells that the header has no name for.
        with warnings.catch_warnings(action="error", category=pandas.errors.ParserWarning):
            return pandas.read_csv(path, skipinitialspace=True, **exact, **asdict(csv))
    except InputError:
        raise
    except UnicodeError:
        remedy = "Save it as CSV UTF-8, or set data.csv.encoding, such as to cp1252 or utf-16."
        raise InputError(f"it is not in {csv.encoding}. {remedy}") from None
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        EOFError,
        Warning,
        zipfile.BadZipFile,
    ) as error:
        is_text = suffix == ".csv" and not isinstance(error, OSError)
        hint = ". Check data.csv.sep, data.csv.decimal and data.csv.skiprows." * is_text
        raise InputError(f"it can't be read: {first_line(error).removesuffix('.')}{hint}") from None


def _flat(arrays: Mapping[Any, Any], path: tuple[Any, ...]) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    for key, value in arrays.items():
        if isinstance(value, Mapping):
            found |= _flat(value, (*path, key))
            continue
        try:
            found[name_of((*path, key))] = np.asarray(value)
        except ValueError:
            raise InputError(f"the rows of {key} differ in shape") from None
    return found
