"""`metrics.csv`, which can be read while the run goes on."""

import csv
import io
import math
import mmap
import os
import re
import shutil
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO, Literal

from lit_rl.utils.errors import InputError, first_line
from lit_rl.utils.files import FileInUse, replacing, writing
from lit_rl.utils.notices import log

Mode = Literal["max", "min"]
_LOWER_IS_BETTER = re.compile(r"(?<![a-z])(loss(es)?|errors?|costs?|mse|mae|rmse)(?![a-z])")
_UNREADABLE = (ValueError, csv.Error)
_END = b"\r\n"
_SECONDS_BETWEEN_TRIES = 10


def best_mode(column: str | None, given: Mode | None) -> Mode:
    """`given`, or else the end of the column that its name says is the better."""
    return given or ("min" if _LOWER_IS_BETTER.search(str(column).lower()) else "max")


def read_metrics(path: Path) -> tuple[list[str], list[dict[str, float]]]:
    """The columns, and each row's filled cells."""
    try:
        columns = next(table := _table(path))
        pairs = (zip(columns, row, strict=True) for row in table)
        rows = [{name: float(cell) for name, cell in row if cell} for row in pairs]
        # A spreadsheet may have reordered the rows.
        return columns, sorted(rows, key=lambda row: row.get("env_steps", 0))
    except _UNREADABLE as error:
        raise InputError(f"{path} is not a table of numbers: {first_line(error)}") from None


def latest_env_steps(path: Path) -> float:
    """The last row's env steps, without reading earlier rows. The run may still be writing."""
    with closing(_table(path)) as table, path.open("rb") as file:
        position = next(table).index("env_steps")
        return next((float(cells[position]) for _, cells in _rows_from_the_end(file)), 0.0)


class MetricsFile:
    """Writes the file. While another program holds it, writes are queued for later."""

    def __init__(self, path: Path, env_steps: int) -> None:
        """Resume at `env_steps`. Drop later rows, which a killed job left and will be rerun."""
        self.path = path
        self._columns: list[str] = []
        self._due: deque[Callable[[], None]] = deque()
        # If the size differs from that after our last write, another program has saved the file.
        self._next_try, self._size = 0.0, -1
        self._do(partial(self._rewrite, up_to=env_steps))

    def append(self, row: Mapping[str, float | str]) -> None:
        self._do(partial(self._append, dict(row)))

    def amend(self, env_steps: int, cells: Mapping[str, float]) -> None:
        """Fill in more cells of a recent row."""
        self._do(partial(self._amend, env_steps, dict(cells)))

    def sync(self) -> None:
        """Make the rows so far survive a power cut."""
        self._next_try = 0.0
        if not self._due or self._due[-1] != self._sync:
            self._due.append(self._sync)
        self._catch_up()

    def close(self) -> None:
        """If another program still holds the file, the whole table is written beside it."""
        self._catch_up()
        if self._due:
            held, self.path = self.path, self._beside("whole")
            with writing(self.path):
                shutil.copyfile(held, self.path)
            self._catch_up()
            log.warning(f"Another program still holds {held}. Replace it with {self.path.name}.")

    def _beside(self, kind: str) -> Path:
        names = (self.path.with_name(f"metrics-{kind}-{number}.csv") for number in count(1))
        return next(name for name in names if not name.exists())

    def _do(self, action: Callable[[], None]) -> None:
        self._due.append(action)
        if time.monotonic() >= self._next_try:
            self._catch_up()

    def _catch_up(self) -> None:
        while self._due:
            action = self._due.popleft()
            try:
                if self._size not in (-1, self._present_size()):
                    self._rewrite()
                action()
                self._size = self._present_size()
            except FileInUse:
                if action != self._sync and len(self._due) == 0:
                    log.warning(f"Another program holds {self.path}. Rows wait until it lets go.")
                self._due.appendleft(action)
                self._next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES
                return

    def _present_size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def _rewrite(self, up_to: float = math.inf, added: Sequence[str] = ()) -> None:
        """Write the rows up to an env step again, in our CSV format and with more columns."""
        if not (self.path.exists() or added):
            self._columns = []
            return
        try:
            with replacing(self.path) as file, closing(_table(self.path)) as table:
                if columns := [*next(table), *added]:
                    file.write(_line(columns))
                for row in table:
                    list(map(float, filter(None, row)))  # raises now, and not in the next reader
                    if float(row[columns.index("env_steps")]) <= up_to:
                        file.write(",".join(row + [""] * len(added)).encode() + _END)
            self._columns = columns
        except _UNREADABLE:
            with writing(self.path):
                aside = self.path.rename(self._beside("unreadable"))
            log.warning(f"{self.path} is not a table of numbers. It is kept as {aside.name}.")
            self._rewrite(added=[*self._columns, *added])

    def _append(self, row: Mapping[str, float | str]) -> None:
        self._add_columns(row)
        with self._opened("ab") as file:
            file.write(_line([row.get(name, "") for name in self._columns]))

    def _amend(self, env_steps: int, cells: Mapping[str, float]) -> None:
        """Rewrite only that row and the later ones, in a single write."""
        self._add_columns(cells)
        position = self._columns.index("env_steps")
        with self._opened("r+b") as file:
            with closing(_rows_from_the_end(file)) as rows:
                earlier = (x for x in rows if float(x[1][position]) <= env_steps)
                offset, row = next(earlier, (0, []))
            if row and float(row[position]) == env_steps:
                file.seek(offset)
                later = file.read().partition(_END)[2]
                file.seek(offset)
                new = [cells.get(name, old) for name, old in zip(self._columns, row, strict=True)]
                file.write(_line(new) + later)
                file.truncate()

    def _add_columns(self, names: Mapping[str, object]) -> None:
        if new := [name for name in names if name not in self._columns]:
            self._rewrite(added=new)

    def _sync(self) -> None:
        if self._columns:
            with self._opened("ab") as file:
                os.fsync(file.fileno())

    @contextmanager
    def _opened(self, mode: str) -> Iterator[BinaryIO]:
        with writing(self.path):
            try:
                with self.path.open(mode) as file:
                    yield file  # type: ignore[misc]
            except PermissionError:  # as from Windows, while a spreadsheet has it open
                raise FileInUse(f"Another program holds {self.path}.") from None


def _line(cells: Sequence[object]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().encode()


def _table(path: Path) -> Generator[list[str], None, None]:
    """The header, and then each row that has a filled cell, with as many cells as the header."""
    if not path.exists():
        yield []
        return
    with path.open(newline="", encoding="utf-8-sig") as file:
        yield (header := next(rows := csv.reader(file), []))
        if header and "env_steps" not in header:
            raise ValueError("it has no column env_steps")
        for row in filter(any, rows):
            if len(row) > len(header):
                raise ValueError(f"line {rows.line_num} has more cells than the header")
            if len(row) > 1 or len(header) == 1:  # skip a row that a kill cut off in its first cell
                yield row + [""] * (len(header) - len(row))


def _rows_from_the_end(file: BinaryIO) -> Generator[tuple[int, list[str]], None, None]:
    """Each whole row's offset and cells, in a file as we write it."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = content.rfind(_END)
        while (before := content.rfind(_END, 0, max(end, 0))) >= 0:
            yield before + len(_END), content[before + len(_END) : end].decode().split(",")
            end = before
