"""CSV and TSV files, which do not say what their separator, their quotes or their header are.

So we try each way to read one. If all that fit give the same records, those are its records.
"""

import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tpu_utils import require

from .text_files import suffix_of

Numbered = Iterator[tuple[int, Any]]  # things, each with the line on which it begins
_ONE_COLUMN = "\uffff"  # a separator that is no character
_SAMPLE = 1000  # lines, by which we judge whether a space follows each separator
# How far a reading got is the line at which it failed, or one of these. The furthest is reported.
_NO_RECORDS = -2
_NO_FIELD = -0.5  # divided by the number of columns, so the widest header wins
_TO_THE_END = math.inf  # it fits, but is one of two ways


class _Misfit(Exception):
    """The file cannot be read in this way. Its arguments are how far we got, and the cause."""


def listed_names(names: Iterable[str]) -> str:
    shown = ", ".join(repr(name) for name in names if name) or "none"
    return shown if len(shown) <= 300 else f"{shown[:300]} ..."


def is_numbered(names: Sequence[str]) -> bool:
    return all(map(str.isdecimal, names))


def matching(name: str, keys: Any) -> list[str]:
    """The keys that are `name`, or with none, those that differ from it only in case."""
    exact = [key for key in keys if key == name]
    return exact or [key for key in keys if key.casefold() == name.casefold()]


def _is_padded(lines: list[str], separator: str, names: Sequence[str]) -> bool:
    """Does a space follow every separator? A header tells. Without one, it takes all the rows."""
    text = re.sub(r'"[^"]*"', '""', "".join(lines)).lstrip(f"\n{separator}")
    text, padding = (text, " (?! )") if is_numbered(names) else (text.split("\n")[0], " ")
    after = re.findall(rf"{separator}([^\n{separator}]+)", text)
    return bool(after) and all(re.match(padding, cell) for cell in after)


def _rows(lines: Iterable[str], **dialect: Any) -> Numbered:
    """The rows that are not empty."""
    reader, line = csv.reader(lines, strict=True, **dialect), 1
    try:
        for row in reader:
            if "".join(row).strip():
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        rule = 'a cell that begins with " must end with one, and have "" for any within it'
        before = line - 2  # a reading that takes quotes as text gets further, and says more
        raise _Misfit(before, f"line {line} is a broken row ({error}): {rule}") from None


def _numbers(cells: list[str], names: Sequence[str], spare: str) -> list[str]:
    """The names of the columns if these first cells are a record, and none if they are a header."""
    numbers = [str(i) for i in range(len(cells) + 1)]
    lacks_spare = numbers[-1] in names and spare in numbers  # it is one column too narrow
    numbers.remove(spare if lacks_spare else numbers[-1])
    has_index = cells == ["", *numbers[:-1]]  # as pandas writes it
    return numbers if set(names) <= set(numbers) and not has_index else []


def _records(rows: Numbered, names: Sequence[str], spare: str, columns: int) -> Numbered:
    """The fields `names` of each row, in a table that has at least so many columns."""
    first, cells = next(rows, (0, list[str]()))
    if len(cells) < columns:
        raise _Misfit(_NO_RECORDS, "holds no records")
    numbers = _numbers(cells, names, spare)
    header = numbers or [cell.strip() for cell in cells]
    wanted = []
    for name in names:
        if len(found := matching(name, header)) != 1:
            problem = f"two columns {name!r}: rename one" if found else f"no field {name!r}"
            hint = "with no header, columns are {0}, {1} and so on"
            cause = f"line {first} has {problem}; its fields are {listed_names(header)} ({hint})"
            raise _Misfit(_NO_FIELD / len(header), cause)
        wanted.append(header.index(found[0]))
    width = max(i for i, name in enumerate(header, 1) if name)
    least = width if numbers else max(wanted) + 1
    for line, row in chain([(first, cells)] if numbers else [], rows):
        if len(row) < least or "".join(row[width:]).strip():
            than = f"line {first}" if numbers else f"the header, {listed_names(header)}"
            problem = f"line {line} has {'more' if row[width:] else 'fewer'} cells than {than}"
            raise _Misfit(line, f"{problem}: mend it, or quote a cell that holds the separator")
        yield line, [row[column] for column in wanted]
    if cells == numbers and cells[0] == "0":
        remedy = "if it is pandas' header, delete it; if it is a record, put another before it"
        raise _Misfit(_TO_THE_END, f"line {first} can be read in two ways: {remedy}")


def _is_by_a_writer(lines: Iterable[str]) -> bool:
    """A program that writes tables doubles a quote within a cell, or quotes every row."""
    is_all_quoted = True
    for line in lines:
        if re.search(r'(^|\t)"[^"\t]*""', line):
            return True
        is_all_quoted &= bool(re.fullmatch(r'(".*")?\n?', line))
    return is_all_quoted


def table_records(
    lines: Callable[[], Iterable[str]], path: Path, names: Sequence[str], spare: str
) -> Numbered:
    """`lines` is called again for each reading, so that memory never holds the file."""
    csv.field_size_limit(2**31 - 1)
    head, is_csv = list(islice(lines(), _SAMPLE)), suffix_of(path) == ".csv"
    separators = "\t" if is_numbered(names) and not is_csv else "\t,;|" + _ONE_COLUMN
    skipped = 0
    if hint := re.match(r"\s*sep=(.) *\n", "".join(head)):  # a line that Excel understands
        separators, skipped = hint[1], hint[0].count("\n")
    bare = re.sub(r'"[^"]*"', '""', "".join(head)).split("\n")
    may_be_lines = spare and is_numbered(names) and separators[-1] == _ONE_COLUMN
    if may_be_lines and re.search(r"[\t|]|[,;]\S", next(filter(None, bare), "")):
        separators = separators[:-1]  # these prompts are no prose, but rows with their answers

    def read(separator: str, quoting: int) -> Numbered:
        padded = _is_padded(head[skipped:], re.escape(separator), names)
        rest = chain("\n" * skipped, islice(lines(), skipped, None))
        rows = _rows(rest, delimiter=separator, quoting=quoting, skipinitialspace=padded)
        is_last_resort = separator == _ONE_COLUMN or len(separators) == 1
        return _records(rows, names, spare, 1 if is_last_resort else 2)

    fitting: dict[int, tuple[str, int]] = {}  # the first way that gives each list of records
    misfits = []
    for separator in separators:
        # In a TSV or a single column, quotes are often only text.
        for quoting in [csv.QUOTE_MINIMAL, csv.QUOTE_NONE][: 1 + (separator in "\t\uffff")]:
            try:
                records = hash(tuple(hash(tuple(row)) for _, row in read(separator, quoting)))
            except _Misfit as misfit:
                misfits.append(misfit.args)
                continue
            fitting.setdefault(records, (separator, quoting))
            if hint or (is_csv and separator != "\t") or _is_by_a_writer(lines()):
                break
    reached, cause = max(misfits, default=(0, ""))
    require(fitting and reached < _TO_THE_END, f"{path} {cause}")
    remedy = _how_to_settle(fitting.values())
    require(len(fitting) == 1, f"{path} can be read in two ways: {remedy}")
    separator, quoting = fitting.popitem()[1]
    if may_be_lines and separator == _ONE_COLUMN:  # if most have a separator, a row is ragged
        has_one = [bool(re.search("[\t,;|]", line)) for line in bare if line]
        problem = cause if reached > 0 else "line 1 has fewer cells than most"
        require(2 * sum(has_one) <= len(has_one), f"{path} {problem}; for whole lines, quote each")
    return read(separator, quoting)


def _how_to_settle(ways: Iterable[tuple[str, int]]) -> str:
    separators = dict(ways)
    if len(separators) == 1:
        return (
            "if a program put its quotes there, put a line of sep= and a tab first; if they are "
            "part of the text, save the file as JSON lines"
        )
    lines = " or ".join(f"sep={separator}" for separator in separators if separator != _ONE_COLUMN)
    return f"to name its separator, put the line {lines} first; to take whole lines, quote each"
