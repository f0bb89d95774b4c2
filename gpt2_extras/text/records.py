"""Records with fields, from JSON, CSV, TSV or the lines of a text."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from tpu_utils import UserError, require

from ..system.console import warn
from .text_files import read_text

_JSON, _CSV = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
TABLES = _JSON + _CSV
_Numbered = Iterator[tuple[int, Any]]  # things, each with the line on which it begins
_DECODER = json.JSONDecoder(  # 1.50 stays 1.50
    parse_int=str, parse_float=str, parse_constant=lambda word: word.replace("NaN", "")
)
_ITEM = re.compile(r"[^\s,:]")  # in JSON, where the next key, value or closing bracket begins
_ONE_COLUMN = "\uffff"  # a separator that is no character


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    """Each with its newline."""
    begun: list[str] = []
    for piece in pieces:
        *ended, rest = piece.split("\n")
        for end in ended:
            yield "".join([*begun, end, "\n"])
            begun = []
        begun.append(rest)
    yield "".join(begun)


def _first_row(lines: _Numbered) -> tuple[int, str]:
    """The next line that is not an empty row. With none left, its number is 0."""
    return next((line for line in lines if not re.fullmatch(r'[\s,;|"]*', line[1])), (0, ""))


def _listed(names: Iterable[str]) -> str:
    shown = ", ".join(repr(name) for name in names if name) or "none"
    return shown if len(shown) <= 300 else f"{shown[:300]} ..."


def _items(text: str, at: int) -> _Numbered:
    """The keys and values in the valid JSON that opens at `at`, each with where it begins."""
    at += 1
    while (found := _ITEM.search(text, at)) and found[0] not in "]}":
        value, at = _DECODER.raw_decode(text, found.start())
        yield found.start(), value


def _json_records(text: str, line: int, path: Path, names: Sequence[str]) -> _Numbered:
    """Those of one value: a record, a list of them, or an object that holds such a list."""
    try:
        whole, at, counted = _DECODER.decode(text := text.strip()), 0, 0
    except (json.JSONDecodeError, RecursionError) as error:
        where = f"{path} line {line + getattr(error, 'lineno', 1) - 1}"
        cause = getattr(error, "msg", "it is nested too deeply")
        form = "the file must have an object on each line, or hold one list of objects"
        raise UserError(f"{where} is not valid JSON ({cause}): {form}") from None
    roots = {*names, *(name.split("[")[0] for name in names)}
    if isinstance(whole, dict) and not roots & set(whole):
        items = list(_items(text, 0))
        lists = {
            key: start
            for (_, key), (start, value) in zip(items[::2], items[1::2], strict=True)
            if isinstance(value, list) and value and isinstance(value[0], dict)
            if "\n" in text or roots & set(value[0])
        }
        problem = f"{path} has several lists of objects, {_listed(lists)}"
        require(len(lists) < 2, f"{problem}: save the one that you mean in a file of its own")
        at = sum(lists.values())
    for start, record in _items(text, at) if text[at] == "[" else [(0, whole)]:
        line, counted = line + text.count("\n", counted, start), start
        yield line, record


def _json_file(first: tuple[int, str], lines: _Numbered, path: Path, names: Any) -> _Numbered:
    opening = first[1].strip()
    is_unfinished = opening == "{" or (path.suffix.lower() == ".json" and opening[-1] != "}")
    if opening[0] == "[" or is_unfinished:
        first = first[0], first[1] + "".join(text for _, text in lines)
    for line, text in chain([first], lines):
        yield from _json_records(text, line, path, names) if text.strip() else ()


def _cells(text: str, separator: str, **how: Any) -> list[str]:
    return next(csv.reader([text], delimiter=separator, **how))


def _separator(first: str, path: Path, names: Sequence[str], hint: str) -> str:
    """That under which the first row has `names`, or the `hint`, or what suits the file's name."""
    is_csv, words = path.suffix.lower() == ".csv", {n for n in names if not n.isdecimal()}

    def merit(separator: str) -> tuple[int, ...]:
        header = [cell.strip() for cell in _cells(first, separator, skipinitialspace=True)]
        is_usual = len(header) > 1 and separator in ("," if is_csv and "\t" not in first else "\t")
        found = len(words & set(header))
        return found, separator == hint, is_usual, len(header) * bool(is_csv or words)

    return max(f"{_ONE_COLUMN},;\t|", key=merit)


def _is_quoted(texts: list[str], separator: str, line: int, path: Path) -> bool:
    """In a TSV or a single column, are quotes a spreadsheet's? Mostly they are only text."""
    is_even = len({text.count("\t") for text in texts if text.strip()}) == 1
    reader = csv.reader(texts, delimiter=separator, strict=True)
    joined, needless, at = [], [], 0  # lines whose quotes hide a whole row, or protect nothing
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


def _table_rows(first: tuple[int, str], lines: _Numbered, path: Path, names: Any) -> _Numbered:
    """The rows that are not empty."""
    csv.field_size_limit(2**31 - 1)
    hint = "".join(re.findall(r"^sep=(.)\s*$", first[1]))  # a line that Excel understands
    first = _first_row(lines) if hint else first
    line, separator = first[0], _separator(first[1], path, names, hint)
    texts: Any = (text for _, text in chain([first], lines))
    is_plain = False
    if separator in ("\t", _ONE_COLUMN):
        is_plain = not _is_quoted(texts := list(texts), separator, line, path)
    padding = r" (?! )" if all(map(str.isdecimal, names)) else " "  # data may be indented
    padded = [re.match(padding, cell) for cell in _cells(first[1], separator)[1:] if cell]
    how: dict[str, Any] = {"quoting": csv.QUOTE_NONE} if is_plain else {"strict": True}
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=all(padded or [0]), **how)
    try:
        for row in reader:
            if "".join(row).strip():
                yield line, row
            line = first[0] + reader.line_num
    except csv.Error as error:
        rule = 'a cell that begins with " must end with one, and have "" for any within it'
        raise UserError(f"{path} line {line} is a broken row ({error}): {rule}") from None


def _table_records(rows: _Numbered, path: Path, names: Sequence[str], spare: str) -> _Numbered:
    line, cells = next(rows, (1, []))
    header, where = [name.strip() for name in cells], f"{path} line {line}"
    if all(map(str.isdecimal, names)):
        is_label = len(names) == 1 and int(names[0]) <= len(cells)  # as in the row 1,Hello
        if set(names) <= set(header) and ("".join(header).isdecimal() or not is_label):
            warn(f"{where} holds the template's numbers, and so is taken as a header")
        else:
            header, rows = list(map(str, range(len(cells) + 1))), chain([(line, cells)], rows)
            lacks_spare = header[-1] in names and spare in header  # it is one column too narrow
            header.remove(spare if lacks_spare else header[-1])
    for name in names:
        problem = f"{where} has no field {name!r}; its fields are {_listed(header)}"
        require(name in header, f"{problem} (with no header, columns are {{0}}, {{1}} and so on)")
        require(header.count(name) == 1, f"{where} has two columns {name!r}: rename one")
    width = max((i for i, name in enumerate(header, 1) if name), default=0)
    for line, row in rows:
        if "".join(row[width:]).strip():
            problem = f"{path} line {line} has more cells than the header, {_listed(header)}"
            raise UserError(f"{problem}: put quotes around a cell that holds the separator")
        yield line, dict(zip(header, row, strict=False))


def _way_in(value: Any) -> str:
    """The steps to some text inside a list or an object, as a template spells them."""
    if not (value and isinstance(value, list | dict)):
        return ""
    key = 0 if isinstance(value, list) else max(value, key=lambda k: (len(str(value[k])), k))
    return f"[{key}]{_way_in(value[key])}"


def _how_to_reach(name: str, value: Any) -> str:
    """A chat may begin with a system turn, so only its end is sure to be a question and answer."""
    turns = value if isinstance(value, list) and len(value) > 1 else [""]
    if isinstance(turns[-1], dict) and {"role", "from"} & set(turns[-1]):
        text = _way_in({key: A for key, A in turns[-1].items() if key not in ("role", "from")})
        last_two = f"its last two turns are {{{name}[-2]{text}}} and {{{name}[-1]{text}}}"
        return f"{last_two}, and docs/llama.md shows how to learn from all of a chat"
    return f"name a text inside it, as in {{{name}{_way_in(value)}}}"


def _field(record: Any, name: str, path: Path, line: int) -> str:
    where, value = f"{path} line {line}", record
    require(isinstance(record, dict), f'{where} is not an object with fields, as in {{"a": 1}}')
    for key in [name] if name in record else re.findall(r"[^\[\]]+", name):
        if isinstance(value, list) and key in map(str, range(-len(value), len(value))):
            value = value[int(key)]
        elif isinstance(value, dict) and key in value:
            value = value[key]
        elif value is not None:
            fields = _listed(value if isinstance(value, dict) else record)
            hint = "" if path.suffix.lower() in TABLES else " (for more, name it .jsonl or .csv)"
            raise UserError(f"{where} has no field {name!r}; its fields are {fields}{hint}")
    if isinstance(value, list | dict):
        problem = f"{where} has {'a list' if isinstance(value, list) else 'an object'} in {name!r}"
        raise UserError(f"{problem}: {_how_to_reach(name, value)}")
    text = json.dumps(value) if isinstance(value, bool) else value or ""
    is_whole = text.isascii() or not re.search("[\ud800-\udfff]", text)
    require(is_whole, f"{where} has half of a character in {name!r}: mend it")
    return text


def read_records(path: Path, encoding: str, names: Sequence[str], spare: str = "") -> _Numbered:
    """The fields `names` of each record, as text. Prompts may lack their answer, `spare`."""
    lines: _Numbered = enumerate(_lines(read_text(path, encoding)), 1)
    records: _Numbered
    if path.suffix.lower() not in TABLES and not all(map(str.isdecimal, names)):
        name = names[0] if spare else "line"
        records = ((n, {name: text.removesuffix("\n")}) for n, text in lines if text.strip())
    elif not (first := _first_row(lines))[0]:
        return
    elif path.suffix.lower() in _JSON:
        records = _json_file(first, lines, path, names)
    else:
        records = _table_records(_table_rows(first, lines, path, names), path, names, spare)
    for line, record in records:
        yield line, [_field(record, name, path, line) for name in names]
