"""CSV and TSV files: their separator, their quotes and their header."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tpu_utils import UserError, require

from ..system.console import warn
from .text_files import suffix_of

Numbered = Iterator[tuple[int, Any]]  # things, each with the line on which it begins
_ONE_COLUMN = "\uffff"  # a separator that is no character
_SEPARATORS = "\t;|," + _ONE_COLUMN  # of two that fit, we take the first: it is the rarer in text
_SAMPLE = 1000  # lines, by which the separator is chosen


def first_row(lines: Numbered) -> tuple[int, str]:
    """The next line that is not an empty row. With none left, its number is 0."""
    return next((line for line in lines if not re.fullmatch(r'[\s,;|"]*', line[1])), (0, ""))


def listed_names(names: Iterable[str]) -> str:
    shown = ", ".join(repr(name) for name in names if name) or "none"
    return shown if len(shown) <= 300 else f"{shown[:300]} ..."


def is_numbered(names: Sequence[str]) -> bool:
    return all(map(str.isdecimal, names))


def _is_padded(sample: list[str], separator: str, names: Sequence[str]) -> bool:
    """Does a space follow every separator? A header tells. Without one, it takes all the rows."""
    text = "".join(sample if is_numbered(names) else sample[:1])
    outside_quotes = re.sub(r'"[^"]*"', '""', text)
    after = re.findall(rf"{re.escape(separator)}([^\n{re.escape(separator)}]+)", outside_quotes)
    padding = r" (?! )" if is_numbered(names) else " "  # data may be indented
    return bool(after) and all(re.match(padding, cell) for cell in after)


def _fit(sample: list[str], separator: str, names: Sequence[str]) -> tuple[int, float, int]:
    """How many of the fields it finds, the share of rows that have one width, and stray quotes."""
    reader = csv.reader(sample, delimiter=separator, skipinitialspace=True)
    rows = [row for row in reader if "".join(row).strip()] or [[]]
    if len(sample) == _SAMPLE:
        rows = rows[:-1] or rows  # it may go on past the sample
    header = [cell.strip() for cell in rows[0]]
    if len(header) == 1 and separator != _ONE_COLUMN:
        return -1, 0, 0
    found = sum(name in header or (name.isdecimal() and int(name) < len(header)) for name in names)
    evenness = sum(len(row) == len(header) for row in rows) / len(rows)
    return found, evenness, -sum(cell.count('"') for row in rows for cell in row)


def _separator(sample: list[str], path: Path, line: int, names: Sequence[str], spare: str) -> str:
    """The one that finds the template's fields, and gives all rows one width."""
    if is_numbered(names) and suffix_of(path) != ".csv":
        return "\t"
    if spare.isdecimal():  # if the answer's column is missing, those after it move up
        names = [str(int(n) - 1) if n.isdecimal() and int(n) > int(spare) else n for n in names]
    fits = {separator: _fit(sample, separator, names) for separator in _SEPARATORS}
    best, *rivals = [separator for separator, fit in fits.items() if fit == max(fits.values())]
    if rivals and fits[best][0] == len(names):
        remedy = f"to split it at {rivals[0]!r}, put the line sep={rivals[0]} first"
        if rivals[0] == _ONE_COLUMN:
            remedy = "to take whole lines, put quotes around each"
        warn(f"{path} line {line} can be read in two ways, and is split at {best!r}: {remedy}")
    return best


def _is_quoted(texts: list[str], separator: str, line: int, path: Path) -> bool:
    """In a TSV or a single column, are quotes a spreadsheet's? Mostly they are only text."""
    is_even = len({text.count("\t") for text in texts if text.strip()}) == 1
    reader = csv.reader(texts, delimiter=separator, strict=True)
    joined = []  # lines whose quotes hide a whole row
    needless = []  # lines whose quotes protect nothing
    at = 0
    try:
        for row in reader:
            if any("\n" in cell and ("\t" in cell or separator != "\t") for cell in row):
                joined.append(line + at)
            elif is_even and '"' in texts[at] and not re.search('[",\n]', "".join(row)):
                needless.append(line + at)
            at = reader.line_num
    except csv.Error:
        return False
    is_quoted = not (joined and is_even and separator == "\t")
    if doubts := joined or needless:
        taken = "a spreadsheet's, and dropped" if is_quoted else "text"
        problem = f"{path} line {doubts[0]} can be read in two ways, and its quotes are taken as"
        warn(f"{problem} {taken}: if that is wrong, save the file as JSON lines")
    return is_quoted


def _rows(lines: Numbered, path: Path, names: Sequence[str], spare: str) -> Numbered:
    """The rows that are not empty."""
    csv.field_size_limit(2**31 - 1)
    first_line, text = first_row(lines)
    hint = "".join(re.findall(r"^sep=(.)\s*$", text))  # a line that Excel understands
    if hint:
        first_line, text = first_row(lines)
    rest = (text for _, text in lines)
    sample = [text, *islice(rest, _SAMPLE - 1)]
    separator = hint or _separator(sample, path, first_line, names, spare)
    texts: Any = chain(sample, rest)
    how: dict[str, Any] = {"strict": True}
    if separator in ("\t", _ONE_COLUMN):
        texts = list(texts)
        if not _is_quoted(texts, separator, first_line, path):
            how = {"quoting": csv.QUOTE_NONE}
    is_padded = _is_padded(sample, separator, names)
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=is_padded, **how)
    line = first_line
    try:
        for row in reader:
            if "".join(row).strip():
                yield line, row
            line = first_line + reader.line_num
    except csv.Error as error:
        rule = 'a cell that begins with " must end with one, and have "" for any within it'
        raise UserError(f"{path} line {line} is a broken row ({error}): {rule}") from None


def _is_header(cells: list[str], after: list[str], names: Sequence[str], where: str) -> bool:
    """For a template of numbers. pandas writes 0,1,2 and so on, and a year names no column."""
    if any(name in cells and int(name) > len(cells) for name in names):
        warn(f"{where} holds the template's numbers, and so is taken as a header")
        return True
    numbers = cells[1:] if cells[0] == "" else cells  # pandas' index has no name
    if numbers != list(map(str, range(len(numbers)))) or not set(names) <= set(numbers):
        return False
    if cells == ["0"] and "".join(after).isdecimal():
        warn(f"{where} is taken as the first of a column of numbers: if it is a header, delete it")
        return False
    warn(f"{where} is taken as pandas' header: if it is a record, write that line twice")
    return True


def table_records(lines: Numbered, path: Path, names: Sequence[str], spare: str) -> Numbered:
    """Each row as a dict, by the header's names or else by the columns' numbers."""
    rows = _rows(lines, path, names, spare)
    first_two = list(islice(rows, 2))
    if not first_two:
        return
    first_line, cells = first_two[0]
    header = [cell.strip() for cell in cells]
    where = f"{path} line {first_line}"
    has_header = not is_numbered(names) or _is_header(header, first_two[-1][1], names, where)
    if not has_header:
        header = list(map(str, range(len(cells) + 1)))
        lacks_spare = header[-1] in names and spare in header  # it is one column too narrow
        header.remove(spare if lacks_spare else header[-1])
    for name in names:
        problem = f"{where} has no field {name!r}; its fields are {listed_names(header)}"
        require(name in header, f"{problem} (with no header, columns are {{0}}, {{1}} and so on)")
        require(header.count(name) == 1, f"{where} has two columns {name!r}: rename one")
    width = max((i for i, name in enumerate(header, 1) if name), default=0)
    remedy = "put quotes around a cell that holds the separator"
    is_trusted = has_header
    for line, row in chain(first_two[has_header:], rows):
        if "".join(row[width:]).strip():
            problem = f"{path} line {line} has more cells than the header, {listed_names(header)}"
            raise UserError(f"{problem}: {remedy}")
        if not is_trusted and len(row) < len(cells):
            warn(f"{where} has more cells than line {line}: if that is a mistake, {remedy}")
            is_trusted = True
        yield line, dict(zip(header, row, strict=False))
