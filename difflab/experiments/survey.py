"""An example that is many small jobs instead of one optimisation, and the file that lets it go on after a stop."""

import csv
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from difflab import storage
from difflab.experiments import run_folder
from difflab.experiments.experiment import Example

Row = Mapping[str, Any]
_STARTS_A_FORMULA = "=+-@"


class Survey(Example):
    """Built from its options. The same command with the same --out goes on with it, as `difflab resume` does."""

    def __init__(self, options: Any) -> None:
        raise NotImplementedError

    def finish(self, folder: Path) -> None:
        """Do the jobs that the folder's `Ledger` lacks, and write the results."""
        raise NotImplementedError


class Ledger:
    """The finished jobs, as one line of JSON for each batch of them. A kill loses at most the line being written."""

    def __init__(self, folder: Path) -> None:
        self._path, self.rows = folder / run_folder.LEDGER, list[Row]()
        whole = self._path.read_bytes().rpartition(b"\n")[0] if self._path.exists() else b""
        for line in whole.splitlines():
            try:
                entry = json.loads(line)
                version, rows = entry["format"], entry["rows"]
            except (ValueError, KeyError, TypeError):
                raise ValueError(f"{self._path} is damaged. Delete the line that is no JSON, and resume.") from None
            storage.check_format(version, run_folder.FORMAT, self._path)
            self.rows += rows
        self._length = len(whole) + bool(whole)

    def add(self, rows: Sequence[Row]) -> None:
        line = json.dumps({"format": run_folder.FORMAT, "rows": rows}).encode() + b"\n"
        with self._path.open("ab") as file:
            file.truncate(self._length)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self.rows += rows
        self._length += len(line)


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    """A CSV file that a spreadsheet opens as UTF-8, and in which it takes no text for a formula."""

    def cell(value: object) -> object:
        is_risky = isinstance(value, str) and (value[:1].isspace() or value[:1] in tuple(_STARTS_A_FORMULA))
        return f"'{value}" if is_risky else value

    with (
        storage.atomically(path) as partial,
        partial.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file,
    ):
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)  # so that no semicolon or tab starts a new cell
        table.writerow(map(cell, columns))
        table.writerows([cell(row.get(column, "")) for column in columns] for row in rows)
