"""`metrics.csv`, which can be read while the run goes on."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path

from lit_rl.notices import log
from lit_rl.runs.files import write_atomically, writing


def read_metrics(path: Path) -> list[dict[str, float]]:
    """Each row's filled cells."""
    return _as_numbers(_read(path)[1])


def read_columns(path: Path) -> list[str]:
    """The header, without parsing the rows."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        return _parse(file.readline())[0]


class MetricsFile:
    def __init__(self, path: Path, env_steps: int) -> None:
        """Go on from `env_steps`. Later rows, left by a killed job, are about to be run again."""
        self.path = path
        try:
            self._columns, rows = _rows_up_to(path, env_steps)
        except (ValueError, KeyError, TypeError, csv.Error):
            self._columns, rows = [], []
            names = (path.with_name(f"metrics-unreadable-{number}.csv") for number in count(1))
            aside = path.rename(next(name for name in names if not name.exists()))
            log.warning(f"{path} is no longer a table of numbers. It is kept as {aside.name}.")
        if path.exists():
            self._rewrite(rows)

    def append(self, row: Mapping[str, float | str]) -> None:
        if new := [name for name in row if name not in self._columns]:
            self._columns += new
            self._rewrite(_read(self.path)[1])
        with writing(self.path), self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)

    def amend(self, env_steps: int, cells: Mapping[str, float]) -> None:
        """Fill in more cells of an earlier row."""
        self._columns += [name for name in cells if name not in self._columns]
        rows = _read(self.path)[1]
        self._rewrite({**x, **cells} if float(x["env_steps"]) == env_steps else x for x in rows)

    def sync(self) -> None:
        """Make the rows so far survive a power cut."""
        if self._columns:
            with writing(self.path), self.path.open("a") as file:
                os.fsync(file.fileno())

    def _rewrite(self, rows: Iterable[Mapping[str, object]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        if self._columns:
            writer.writeheader()
        writer.writerows(rows)
        write_atomically(self.path, text.getvalue().encode())


def _rows_up_to(path: Path, env_steps: int) -> tuple[list[str], list[dict[str, str]]]:
    """Another program may have saved the file since, with other line ends or without the last."""
    content = path.read_bytes() if path.exists() else b""
    columns, rows = _parse(content + b"\n") if content else ([], [])
    if rows and None in rows[-1].values():  # cut short by a kill
        rows.pop()
    if not rows and "env_steps" not in columns:  # likewise, within the header
        return [], []
    rows = [row for row in rows if any(row.values()) and float(row["env_steps"]) <= env_steps]
    _as_numbers(rows)  # raises now, and not in whatever reads the file next
    return columns, rows


def _as_numbers(rows: list[dict[str, str]]) -> list[dict[str, float]]:
    return [{name: float(cell) for name, cell in row.items() if cell} for row in rows]


def _read(path: Path) -> tuple[list[str], list[dict[str, str]]]:
    return _parse(path.read_bytes() if path.exists() else b"")


def _parse(content: bytes) -> tuple[list[str], list[dict[str, str]]]:
    whole_lines = content[: content.rfind(b"\n") + 1]  # the last may be half written
    reader = csv.DictReader(io.StringIO(whole_lines.decode("utf-8-sig"), newline=""))
    rows = list(reader)
    return list(reader.fieldnames or []), rows
