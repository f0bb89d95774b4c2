"""Records with fields, from JSON, CSV, TSV or the lines of a text."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from tpu_utils import UserError, require

from .tables import Numbered, first_row, is_numbered, listed_names, table_records
from .text_files import read_text, suffix_of

_JSON = ".json", ".jsonl", ".ndjson"
TABLES = *_JSON, ".csv", ".tsv"
_DECODER = json.JSONDecoder(  # 1.50 stays 1.50
    parse_int=str, parse_float=str, parse_constant=lambda word: word.replace("NaN", "")
)
_ITEM = re.compile(r"[^\s,:]")  # in JSON, where the next key, value or closing bracket begins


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


def _items(text: str, at: int) -> Numbered:
    """The keys and values in the valid JSON that opens at `at`, each with where it begins."""
    at += 1
    while (found := _ITEM.search(text, at)) and found[0] not in "]}":
        value, at = _DECODER.raw_decode(text, found.start())
        yield found.start(), value


def _json_records(text: str, line: int, path: Path, names: Sequence[str]) -> Numbered:
    """Those of one value: a record, a list of them, or an object that holds such a list."""
    text = text.strip()
    try:
        whole = _DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError) as error:
        where = f"{path} line {line + getattr(error, 'lineno', 1) - 1}"
        cause = getattr(error, "msg", "it is nested too deeply")
        form = "the file must have an object on each line, or hold one list of objects"
        raise UserError(f"{where} is not valid JSON ({cause}): {form}") from None
    at = 0  # where the record or the list begins
    roots = {*names, *(name.split("[")[0] for name in names)}
    if isinstance(whole, dict) and not roots & set(whole):
        items = list(_items(text, 0))
        lists = {
            key: start
            for (_, key), (start, value) in zip(items[::2], items[1::2], strict=True)
            if isinstance(value, list) and value and isinstance(value[0], dict)
            if "\n" in text or roots & set(value[0])
        }
        problem = f"{path} has several lists of objects, {listed_names(lists)}"
        require(len(lists) < 2, f"{problem}: save the one that you mean in a file of its own")
        at = sum(lists.values())
    counted = 0
    for start, record in _items(text, at) if text[at] == "[" else [(0, whole)]:
        line += text.count("\n", counted, start)
        counted = start
        yield line, record


def _json_file(lines: Numbered, path: Path, names: Sequence[str]) -> Numbered:
    first = first_row(lines)
    opening = first[1].strip()
    if not opening:
        return
    is_unfinished = opening == "{" or (suffix_of(path) == ".json" and opening[-1] != "}")
    if opening[0] == "[" or is_unfinished:
        first = first[0], first[1] + "".join(text for _, text in lines)
    for line, text in chain([first], lines):
        yield from _json_records(text, line, path, names) if text.strip() else ()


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
    where = f"{path} line {line}"
    value = record
    require(isinstance(record, dict), f'{where} is not an object with fields, as in {{"a": 1}}')
    for key in [name] if name in record else re.findall(r"[^\[\]]+", name):
        if isinstance(value, list) and key in map(str, range(-len(value), len(value))):
            value = value[int(key)]
        elif isinstance(value, dict) and key in value:
            value = value[key]
        elif value is not None:
            fields = listed_names(value if isinstance(value, dict) else record)
            hint = "" if suffix_of(path) in TABLES else " (for more, name it .jsonl or .csv)"
            raise UserError(f"{where} has no field {name!r}; its fields are {fields}{hint}")
    if isinstance(value, list | dict):
        problem = f"{where} has {'a list' if isinstance(value, list) else 'an object'} in {name!r}"
        raise UserError(f"{problem}: {_how_to_reach(name, value)}")
    text = json.dumps(value) if isinstance(value, bool) else value or ""
    is_whole = text.isascii() or not re.search("[\ud800-\udfff]", text)
    require(is_whole, f"{where} has half of a character in {name!r}: mend it")
    return text


def read_records(path: Path, encoding: str, names: Sequence[str], spare: str = "") -> Numbered:
    """The fields `names` of each record, as text. Prompts may lack their answer, `spare`."""
    lines: Numbered = enumerate(_lines(read_text(path, encoding)), 1)
    records: Numbered
    if suffix_of(path) not in TABLES and not is_numbered(names):
        name = names[0] if spare else "line"
        records = ((n, {name: text.removesuffix("\n")}) for n, text in lines if text.strip())
    elif suffix_of(path) in _JSON:
        records = _json_file(lines, path, names)
    else:
        records = table_records(lines, path, names, spare)
    for line, record in records:
        yield line, [_field(record, name, path, line) for name in names]
