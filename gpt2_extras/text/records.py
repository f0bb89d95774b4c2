"""Records with fields, from JSON, CSV, TSV or the lines of a text."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

from tpu_utils import UserError, require

from .tables import Numbered, is_numbered, listed_names, matching, table_records
from .text_files import read_text, suffix_of

_JSON = ".json", ".jsonl", ".ndjson"
TABLES = *_JSON, ".csv", ".tsv"
_DECODER = json.JSONDecoder(  # 1.50 stays 1.50
    parse_int=str, parse_float=str, parse_constant=lambda word: word.replace("NaN", "")
)
_ITEM = re.compile(r"[^\s,:]")  # in JSON, where the next key, value or closing bracket begins


def _lines(path: Path, encoding: str) -> Iterator[str]:
    """Each with its newline."""
    begun: list[str] = []
    for piece in read_text(path, encoding):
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


def _decoded(text: str, line: int, path: Path) -> Any:
    try:
        return _DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError) as error:
        where = f"{path} line {line + getattr(error, 'lineno', 1) - 1}"
        cause = getattr(error, "msg", "it is nested too deeply")
        form = "the file must have a record on each line, or hold one list of records"
        raise UserError(f"{where} is not valid JSON ({cause}): {form}") from None


def _as_dict(value: Any) -> dict[str, Any]:
    """A list's fields are its positions, from either end. A text is the one field `line`."""
    if isinstance(value, list):
        return {str(i): value[i] for i in range(-len(value), len(value))}
    return value if isinstance(value, dict) else {"line": value}


def _fit(record: Any, names: Sequence[str]) -> int:
    """How many of the template's fields it has."""
    keys = _as_dict(record)
    return sum(name in keys or bool(matching(name.split("[")[0], keys)) for name in names)


def _json_document(text: str, path: Path, names: Sequence[str]) -> Numbered:
    """One value is a list of records, or an object that holds such a list, or itself a record."""
    whole, at = _decoded(text, 1, path), len(text) - len(text.lstrip())
    if isinstance(whole, dict):
        items = list(_items(text, at))
        ways = {"the outer object": (_fit(whole, names), at)}
        for (_, key), (start, value) in zip(items[::2], items[1::2], strict=True):
            if isinstance(value, list) and value:
                ways[key] = _fit(value[0], names), start
        most, at = max(ways.values())
        best = [key for key, (fit, _) in ways.items() if fit == most > 0]
        problem = f"{path} has the template's fields in several places, {listed_names(best)}"
        require(len(best) < 2, f"{problem}: save the records that you mean in a file of their own")
    is_one_row = is_numbered(names) and isinstance(_as_dict(whole).get("0"), str)
    if is_one_row and len(set(names)) == 1:  # or it may be a list of texts, each with the one field
        is_one_row = suffix_of(path) != ".json" and len(whole) <= 2
    line, counted = 1, 0
    for start, record in _items(text, at) if text[at] == "[" and not is_one_row else [(at, whole)]:
        line += text.count("\n", counted, start)
        counted = start
        yield line, record


def _json_file(lines: Iterator[str], path: Path, names: Sequence[str]) -> Numbered:
    """It is JSON lines if it has several, of which the first is a whole value."""
    lines, again = tee(lines)
    filled = ((line, text) for line, text in enumerate(lines, 1) if text.strip())
    first_two = list(islice(filled, 2))
    if len(first_two) == 2 and _is_whole(first_two[0][1]):
        del again  # or `tee` would keep every line for it
        return ((n, _decoded(text.rstrip(), n, path)) for n, text in chain(first_two, filled))
    return _json_document("".join(again), path, names) if first_two else iter(())


def _is_whole(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return _DECODER.decode(text) is not None
    return False


def _way_in(value: Any) -> str:
    """The steps to the longest text inside an object, as a template spells them."""
    if not (value and isinstance(value, dict)):
        return ""
    key = max(value, key=lambda key: (key not in ("role", "from"), len(str(value[key]))))
    return f"[{key}]{_way_in(value[key])}"


def _how_to_reach(name: str, value: Any) -> str:
    """No hint may lead to a run on a sliver of the data."""
    if isinstance(value, dict):
        pandas = 'if pandas wrote the file, write it again with to_json(orient="records")'
        is_column = all(map(str.isdecimal, value))
        inside = f"name a text inside it, as in {{{name}{_way_in(value)}}}"
        return pandas if is_column else f"{inside}; {pandas}"
    if value[1:] and {"role", "from"} & set(_as_dict(value[-1])):
        text = _way_in(value[-1])
        last_two = f"its last two turns are {{{name}[-2]{text}}} and {{{name}[-1]{text}}}"
        return f"{last_two}, and docs/llama.md shows how to learn from all of a chat"
    return "join its items into one text, or make a record of each"


def _field(record: Any, name: str, where: str) -> str:
    value = record
    for key in [name] if name in _as_dict(record) else re.findall(r"[^\[\]]+", name):
        fields = _as_dict(value)
        if len(found := matching(key, fields)) == 1:
            value = fields[found[0]]
        elif value is not None or record is None:
            raise UserError(f"{where} has no field {name!r}; its fields are {listed_names(fields)}")
    if isinstance(value, list | dict):
        problem = f"{where} has {'a list' if isinstance(value, list) else 'an object'} in {name!r}"
        raise UserError(f"{problem}: {_how_to_reach(name, value)}")
    text = json.dumps(value) if isinstance(value, bool) else value or ""
    is_whole = text.isascii() or not re.search("[\ud800-\udfff]", text)
    require(is_whole, f"{where} has half of a character in {name!r}: mend it")
    return text


def read_records(path: Path, encoding: str, names: Sequence[str], spare: str = "") -> Numbered:
    """The fields `names` of each record, as text. Prompts may lack their answer, `spare`."""
    lines = _lines(path, encoding)
    if suffix_of(path) in _JSON:
        is_lone_prompt = spare and len(set(names)) == 1
        for line, record in _json_file(lines, path, names):
            if is_lone_prompt and isinstance(record, str):
                record = {names[0]: record}
            yield line, [_field(record, name, f"{path} line {line}") for name in names]
    elif suffix_of(path) in TABLES or is_numbered(names):
        kept = [] if path.is_file() else list(lines)  # a pipe can be read only once
        yield from table_records(lambda: kept or _lines(path, encoding), path, names, spare)
    else:
        problem = f"{path} has no field but {{line}}: for more, name it .jsonl or .csv"
        for line, text in enumerate(lines, 1):
            require(set(names) == {names[0] if spare else "line"}, problem)
            if text.strip():
                yield line, [text.removesuffix("\n")] * len(names)
