"""Records with named fields, from JSON lines, a JSON array, CSV, TSV or the lines of a text."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any

from tpu_utils import UserError, require

from .text_files import read_text

_JSON, _CSV = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
TABLES = _JSON + _CSV
_Numbered = Iterator[tuple[int, Any]]  # things, each with the line on which it begins
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)  # 1.50 stays 1.50
_SPACE = re.compile(r"\s*")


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


def _is_preamble(line: tuple[int, str]) -> bool:
    """Is it an empty row, or the line in which Excel names the separator?"""
    return bool(re.fullmatch(r'[\s,;|"]*|sep=.\s*', line[1]))


def _json_at(text: str, at: int, where: str) -> tuple[Any, int]:
    """The value that begins at or after `at`, and where the space after it ends."""
    try:
        value, end = _DECODER.raw_decode(text, _skip(text, at))
    except (json.JSONDecodeError, RecursionError) as error:
        cause = getattr(error, "msg", "it is nested too deeply")
        form = "the file must have an object on each line, or be one array of objects"
        raise UserError(f"{where} is not valid JSON ({cause}): {form}") from None
    return value, _skip(text, end)


def _skip(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _json_array(text: str, line: int, path: Path) -> _Numbered:
    """One element at a time, so that each has its line."""
    at, counted = _skip(text, text.index("[") + 1), 0
    while not text.startswith("]", at):
        line, counted = line + text.count("\n", counted, at), at
        record, at = _json_at(text, at, f"{path} line {line}")
        problem = f"{path} line {line} is not valid JSON: a comma or ] must follow its record"
        require(text.startswith((",", "]"), at), problem)
        yield line, record
        at = _skip(text, at + 1) if text[at] == "," else at
    problem = f"{path} goes on after its array: make it one array, or put an object on each line"
    require(_skip(text, at + 1) == len(text), problem)


def _json_records(first: tuple[int, str], lines: _Numbered, path: Path) -> _Numbered:
    if first[1].lstrip().startswith("["):
        yield from _json_array(first[1] + "".join(text for _, text in lines), first[0], path)
        return
    for line, text in chain([first], lines):
        if text.strip():
            record, end = _json_at(text, 0, f"{path} line {line}")
            require(end == len(text), f"{path} line {line} goes on after its record: break it")
            yield line, record


def _csv_rows(first: tuple[int, str], lines: _Numbered, path: Path, names: set[str]) -> _Numbered:
    """The rows that are not empty. The separator is that under which the header has `names`."""

    def merit(separator: str) -> tuple[int, int]:
        header = next(csv.reader([first[1]], delimiter=separator, skipinitialspace=True))
        return len(names & {name.strip() for name in header}), len(header)

    csv.field_size_limit(2**31 - 1)
    separator = max("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", key=merit)
    texts, is_spaced = (text for _, text in chain([first], lines)), f"{separator} " in first[1]
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    line = first[0]
    try:
        for row in reader:
            if "".join(row).strip():
                yield line, row
            line = first[0] + reader.line_num
    except csv.Error as error:
        rule = 'a cell that begins with " must end with one, and have "" for any within it'
        raise UserError(f"{path} line {line} is a broken row ({error}): {rule}") from None


def _csv_records(rows: _Numbered, path: Path, names: set[str]) -> _Numbered:
    line, cells = next(rows, (1, []))
    header = [name.strip() for name in cells]
    for name in sorted(names):
        require(name in header, _lacking(f"the header in {path} line {line}", name, header))
        require(header.count(name) == 1, f"{path} line {line} has two columns {name!r}: rename one")
    width = max((i for i, name in enumerate(header, 1) if name), default=0)
    for line, row in rows:
        if "".join(row[width:]).strip():
            problem = f"{path} line {line} has more cells than the header, {_listed(header)}"
            raise UserError(f"{problem}: put quotes around a cell that holds the separator")
        yield line, dict(zip(header, row, strict=False))


def _listed(names: Iterable[str]) -> str:
    shown = ", ".join(repr(name) for name in names if name) or "none"
    return shown if len(shown) <= 300 else f"{shown[:300]} ..."


def _lacking(where: str, name: str, present: Iterable[str]) -> str:
    return f"{where} has no field {name!r}; its fields are {_listed(present)}"


def _field(record: Any, name: str, path: Path, line: int) -> str:
    value = record.get(name) if isinstance(record, dict) else None
    if isinstance(value, str) and (value.isascii() or not re.search("[\ud800-\udfff]", value)):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    where = f"{path} line {line}"
    require(isinstance(record, dict), f'{where} is not an object with fields, as in {{"a": 1}}')
    hint = "" if path.suffix.lower() in TABLES else f" (for more, name it {' or '.join(TABLES)})"
    require(name in record, _lacking(where, name, record) + hint)
    kinds = {str: "half of a character", list: "a list", dict: "an object", type(None): "null"}
    problem = f"{where} has {kinds[type(value)]} in {name!r}, where text or a number must be"
    raise UserError(f"{problem}; its fields are {_listed(record)}")


def read_records(path: Path, encoding: str, names: Sequence[str]) -> Iterator[list[str]]:
    """The fields `names` of each record, as text. The file's suffix says what it holds."""
    lines: _Numbered = enumerate(_lines(read_text(path, encoding)), 1)
    records: _Numbered
    if path.suffix.lower() not in TABLES:
        records = (
            (line, {"line": text.removesuffix("\n")}) for line, text in lines if text.strip()
        )
    elif not (first := next(dropwhile(_is_preamble, lines), None)):
        return
    elif path.suffix.lower() in _JSON:
        records = _json_records(first, lines, path)
    else:
        records = _csv_records(_csv_rows(first, lines, path, set(names)), path, set(names))
    for line, record in records:
        yield [_field(record, name, path, line) for name in names]
