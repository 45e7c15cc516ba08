"""The rows of a CSV or TSV file, by column name."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from .lines import read_lines
from .utterance import Place

_LINES_BEFORE_HEADER = 20
_QUOTED_BY_A_SPREADSHEET = re.compile(r'"[^"]*(?:""[^"]*)+"')


class Table:
    """A CSV or TSV file whose delimiter is told from its header.

    The header is the first line that has one of the `expected` column names. `Spk ID` is read as `spk_id`.
    """

    def __init__(self, path: Path, expected: Collection[str]) -> None:
        self._lines = read_lines(path)
        for number, line in enumerate(itertools.islice(self._lines, _LINES_BEFORE_HEADER), 1):
            self._delimiter = max(",\t;|", key=line.count)
            self.columns = ["_".join(name.replace('"', "").lower().split()) for name in line.split(self._delimiter)]
            if any(name in self.columns for name in expected):
                self.header = Place(str(path), number)
                self._header_is_quoted = line.startswith('"')
                break
        else:
            raise Place(str(path), 1).error(f"there is no header with one of the columns {', '.join(expected)}.")
        for name in self.columns:
            if name and self.columns.count(name) > 1:
                raise self.header.error(f"there are two columns named {name!r}.")

    def rows(self, *, bare_quotes: bool = False) -> Iterator[tuple[Place, dict[str, str]]]:
        """Each row that is not empty, with its place.

        With `bare_quotes`, a quotation mark in a tab-separated file is text, and need not be closed.
        """
        bare_quotes = bare_quotes and self._delimiter == "\t" and not self._header_is_quoted
        reader = csv.reader(
            self._lines,
            delimiter=self._delimiter,
            quoting=csv.QUOTE_NONE if bare_quotes else csv.QUOTE_MINIMAL,
            skipinitialspace=True,
            strict=True,
        )
        width = len(self.columns)
        while True:
            place = Place(self.header.file, self.header.line + reader.line_num + 1)
            try:
                cells = [cell.strip() for cell in next(reader)]
            except StopIteration:
                return
            except csv.Error as error:
                raise place.error(f"the row can't be split ({error}). Check its quotation marks.") from None
            if not any(cells):
                continue
            # Even an empty field too many may mean that a delimiter in the text has shifted the rest.
            if len(cells) > width or any(self.columns[len(cells) :]):
                raise place.error(f"the row has {len(cells)} field(s), but the header has {width}.")
            if bare_quotes:
                cells = [_unquoted(cell) if '""' in cell else cell for cell in cells]
            yield place, dict(zip(self.columns, cells, strict=False))


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED_BY_A_SPREADSHEET.fullmatch(cell) else cell
