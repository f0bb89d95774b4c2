"""What a run's folder says of its run, as today's format has it. No other file knows of formats.

Older notes lack some entries, which then have the values that they meant. Before format 7, a note
knew its text only by the fingerprints of one reading, so this file can read texts as those did.
"""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tpu_utils import UserError

from ..system.files import read_json, reading
from ..text.corpus import Corpus, Source, find_sources
from ..text.examples import Template, fields_of, read_examples
from ..text.folders import suitable
from ..text.sets import SCRIPTS, Roles, having, without_copies
from ..text.text_files import END, START, suffix_of
from ..text.token_files import is_token_file
from ..text.tokenizer import Tokenizer
from .safetensors import read_notes

VERSION = 7
COMMAND = "command.json"
_WORD = r"(.*)(?<![a-z])(train(?:ing)?|val(?:id|idation)?|dev|test)(?![a-z]|{})([^/]*)"
_LICENCE_6 = rf"(?s)\A.{{0,32768}}?{START}|{END}.{{0,32768}}?(?:{START}|\Z)"


class RunNote(NamedTuple):
    """The note `run` in a model's weights, which says how it was trained here."""

    version: int = VERSION
    step: int = 0
    identity: dict[str, Any] = {}  # must not change on resume,
    settings: dict[str, Any] = {}  # and may
    each_once: bool = False  # its batches are whole windows, each read once a pass
    changes: str = ""  # the settings that its earlier steps had, if others
    leaks: bool = False  # it may have trained on its validation text
    peeks: bool = False  # its model can see its targets
    given: list[str] = []  # checksums of the bytes of its texts and --val; its template; encoding

    @property
    def is_older(self) -> bool:
        """An earlier release wrote it, which had another lesson, and read some files otherwise."""
        return self.version < VERSION


def read_run_note(weights: Path) -> RunNote | None:
    """None if there is no such file, or if it is a model from elsewhere."""
    if not (text := read_notes(weights).get("run")):
        return None
    with reading(weights):
        run = json.loads(text)
        return RunNote(*(type(A)(run.get(name, A)) for name, A in RunNote()._asdict().items()))


def read_command(folder: Path) -> dict[str, Any]:
    saved = {"directory": ""} | read_json(folder / COMMAND)
    if "texts" not in saved:  # format 2 has one line: python, the script, texts, flags
        words = [word for word in shlex.split(saved["command"]) if word != "-m"][2:]
        return saved | {"texts": list(takewhile(lambda word: word[:2] != "--", words))}
    return saved


def _sets(sources: list[Source], version: int) -> Iterator[Roles]:
    """Each way in which that release may have taken some of these files for a set."""
    named, word = {}, _WORD.format(r"[^/]*\.py$" if version == 6 else "(?!)")
    several = len({source.folder for source in sources} - {None}) > 1
    for source in sources:
        top = source.folder.name if source.folder and several else ""
        if found := re.match(word, f"{top}/{source.name}".lower()):
            rest = re.sub(r"-of-|[0-9a-f]{8,}|[\W\d_]|\bgz$", "", found[1] + found[3])
            named[source] = {"tr": "train", "te": "test"}.get(found[2][:2], "val"), rest
    if version == 6:  # paths had to agree
        trained = {rest for role, rest in named.values() if role == "train"}
        held = {rest for role, rest in named.values() if role != "train"}
        yield {
            source: role
            for source, (role, rest) in named.items()
            if rest in trained and (rest in held or is_token_file(source.path))
        }
        return
    roles = {source: role for source, (role, _) in named.items()}
    yield from ({}, roles)
    yield {source: role for source, role in roles.items() if suffix_of(source.path) not in SCRIPTS}
    yield {source: role for source, role in roles.items() if is_token_file(source.path)}


def _choices(texts: Sequence[str], fields: list[str], encoding: str, version: int) -> Iterator:
    """The files that it may have trained on, validated on, and scored if they were --val."""
    found = find_sources(texts)
    for sources in [suitable(found, fields, encoding), found][: 1 + (version < 6)]:
        for roles in _sets(sources, version):
            homes = {source.path.absolute().parent for source in roles}
            is_whole = set(roles.values()) - {"train"}
            for source in sources:  # what lay with a set was left out
                around = source.path.absolute().parents[: None if source.folder else 1]
                is_spare = is_whole or (source.folder and not is_token_file(source.path))
                roles.setdefault(source, "spare" if is_spare and homes & set(around) else "text")
            roles = {source: roles[source] for source in sources}
            best = next((role for role in ("val", "test") if role in roles.values()), "train")
            ways = ["train", "text"], ["val"], [best, "text"]
            yield [tuple(having(roles, *wanted)) for wanted in ways]


class _Template4(Template):
    def fill(self, values: Sequence[str]) -> tuple[str, str]:
        """Spaces at the end of a cell went to the answer."""
        whole = "".join(map("".join, zip(self._between, values[:-1], strict=False)))
        whole += self._between[-2]
        prompt = whole.rstrip(" ")
        return prompt, whole[len(prompt) :] + values[-1] + self._between[-1]


def _fingerprints(parts: list, options: Any, tokenizer: Tokenizer, old: RunNote) -> Iterator[list]:
    if not options.template:
        licence = _LICENCE_6 if old.version == 6 else "(?!)"
        yield [Corpus(part, tokenizer, options.encoding, licence).fingerprint() for part in parts]
        return
    for kind in [Template, _Template4][: 1 + (old.version < 6)]:
        how = kind(options.template), tokenizer, options.encoding, old.identity["n_ctx"]
        train, *val = (read_examples(part, *how) for part in parts)
        if not val:
            by_prompt = old.version == 6 and len(np.unique(train.entries["prompt_hash"])) >= 10
            train, *val = train.hold_out(train.entries["prompt_hash" if by_prompt else "hash"])
        yield [train.fingerprint(), val[0].sorted_by("hash").fingerprint()]


def is_its_text(old: RunNote, texts: Sequence[str], options: Any, tokenizer: Tokenizer) -> bool:
    """Do these files, read as the release that wrote `old` did, have the fingerprints in it?"""
    stored = [old.identity[name] for name in old.identity if "text" in name]
    how = fields_of(options.template), options.encoding, old.version
    choices = product(_choices(texts, *how), _choices(options.val, *how))
    for train, val in {(ours[0], given[2] or ours[1]) for ours, given in choices}:
        with suppress(UserError):  # then it was not read in that way
            train = without_copies([*train], options.encoding) if old.version == 6 else train
            if stored in _fingerprints([train, val][: 1 + bool(val)], options, tokenizer, old):
                return True
    return False
