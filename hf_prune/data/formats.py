"""From the bytes of a text, JSON or CSV file to its rows. A fault in the file is a ValueError that says where."""

import _csv
import csv
import itertools
import json
import re
import statistics
from collections.abc import Iterator

from .columns import LABEL_COLUMNS, TEXT_COLUMNS, plain

Row = dict[str, object]
#: The keys under which a JSON object may hold a file's rows.
_WRAPPERS = {"data", "rows", "records", "items", "examples", "samples", "instances", "texts"}
_HEADER_WORDS = {*TEXT_COLUMNS, *LABEL_COLUMNS, "prompt", "instruction"}
_SAMPLE_ROWS = 50
_NOT_SPACE = re.compile(r"\S")


def decode(data: bytes) -> str:
    """The text, whatever its encoding and line ends."""
    from bs4.dammit import UnicodeDammit

    text = UnicodeDammit(data, user_encodings=["utf-8"]).unicode_markup if data else ""
    return (text or "").replace("\r\n", "\n").replace("\r", "\n")


def _lines(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def text_rows(text: str) -> Iterator[Row]:
    return ({"text": line} for line in _lines(text))


def json_rows(text: str) -> Iterator[Row]:
    """A row for each value in the file or, if it has only one, for each item of that value's list."""
    values = _json_values(text)
    first = list(itertools.islice(values, 2))
    for value in itertools.chain(_unwrapped(first[0]) if len(first) == 1 else first, values):
        yield value if isinstance(value, dict) else {"text": value}


def _json_values(text: str) -> Iterator[object]:
    decoder, end = json.JSONDecoder(), 0
    while start := _NOT_SPACE.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield value


def _unwrapped(value: object) -> list[object]:
    if isinstance(value, dict):
        lists = [rows for key, rows in value.items() if plain(key) in _WRAPPERS and isinstance(rows, list)]
        if len(lists) == 1 and _HEADER_WORDS.isdisjoint(map(plain, value)):
            return lists[0]
    return value if isinstance(value, list) else [value]


def csv_rows(text: str, usual_separator: str) -> Iterator[Row]:
    """The rows below the header, with every cell as text. Blank rows and unnamed columns are left out."""
    csv.field_size_limit(2**31 - 1)
    separator = max(dict.fromkeys(usual_separator + ",;\t|"), key=lambda candidate: _table_likeness(text, candidate))
    quoted = separator != "\t" or _quotes_enclose_cells(text)
    reader = _reader(text, separator, quoted, strict=True)
    titles = _header_index(list(itertools.islice(_reader(text, separator, quoted), _SAMPLE_ROWS)))
    line = 0
    try:
        header = [name.strip() for name in next(itertools.islice(reader, titles, None), [])]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise ValueError(f"it has two columns called {repeated[0]!r}.")
        line = reader.line_num
        for cells in reader:
            if _count_filled(cells[len(header) :]):
                raise csv.Error(f"it has more cells than the header {header}")
            if _count_filled(cells):
                yield {name: cell for name, cell in itertools.zip_longest(header, cells, fillvalue="") if name}
            line = reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"line {line + 1}: {error}. Put quotes around text that has a {separator!r} or a quote, and double the "
            "quotes inside it."
        ) from error


def _reader(text: str, separator: str, quoted: bool = True, strict: bool = False) -> "_csv.Reader":
    quote = '"' if quoted else None
    return csv.reader(_lines(text), delimiter=separator, quotechar=quote, skipinitialspace=True, strict=strict)


def _count_filled(cells: list[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))


def _has_usual_name(cells: list[str]) -> bool:
    return not _HEADER_WORDS.isdisjoint(map(plain, cells)) and not any(map(str.isdecimal, cells))


def _header_index(rows: list[list[str]]) -> int:
    """The first row with a usual name at the top or below the first gap, or else the first as full as most are."""
    filled = [index for index, cells in enumerate(rows) if _count_filled(cells)]
    below_gap = [index for above, index in itertools.pairwise(filled) if index > above + 1]
    for index in (*filled[:1], *below_gap[:1]):
        if _has_usual_name(rows[index]):
            return index
    # The first cell does not count: a title is there, and the header of an index column is empty.
    widths = {index: _count_filled(rows[index][1:]) for index in filled}
    return next((index for index in filled if widths[index] >= statistics.median_high(widths.values())), 0)


def _table_likeness(text: str, separator: str) -> tuple[bool, bool, int]:
    """How much the file's start looks like a table when it is split on this separator. More is better."""
    rows = list(itertools.islice(_reader(text, separator), _SAMPLE_ROWS)) or [[]]
    index = _header_index(rows)
    header = rows[index]
    is_table = len(header) > 1 and not any(_count_filled(cells[len(header) :]) for cells in rows[index:])
    return _has_usual_name(header), is_table, -index


def _quotes_enclose_cells(text: str) -> bool:
    """Spreadsheets quote the cells of a TSV file as in CSV. Most programs do not, and then a quote is just text."""
    try:
        cells = itertools.chain.from_iterable(_reader(text, "\t", strict=True))
        spanning = sum("\t" in cell and "\n" in cell for cell in cells)
    except csv.Error:
        return False
    return not spanning or len({line.count("\t") for line in _lines(text) if "\t" in line}) > 1
