"""Which files to train on, and which to validate on."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tpu_utils import require

from ..system.console import warn
from .corpus import Corpus, Source, blaming, find_sources
from .folders import suitable
from .records import TABLES
from .text_files import read_text, suffix_of
from .token_files import is_token_file

_NAMED = re.compile(  # the last such word in a path, and its name's rest. A train.py is no set's.
    r"(.*)(?<![a-z])(train(?:ing)?|val(?:id|idation)?|dev|test)(?![a-z]|[^/]*\.py$)([^/]*)"
)
_ROLES = {"tr": "train", "va": "val", "de": "val", "te": "test"}
_NUMBERING = r"-of-|[0-9a-f]{8,}|[\W\d_]|\bgz$"  # as in train-00000-of-00002-a09b74b3.jsonl


class Sources(NamedTuple):
    """A run's files. With none to validate on, it takes the last tenth of the others."""

    train: list[Source]
    val: list[Source]
    left_out: list[Source]

    def token_files(self) -> list[Source]:
        return [source for source in self.train + self.val if is_token_file(source.path)]


def listed(sources: Sequence[Source]) -> str:
    names = [str(source.path) for source in sources]
    if len(names) > 4:
        return f"{names[0]} to {names[-1]} ({len(names)} files)"
    return ", ".join(names)


def _set_among(sources: list[Source]) -> dict[Source, str]:
    """The roles of files whose paths agree, apart from the word for their role and their digits.

    A lone folder's own name does not count. Token files to train on need no others to be a set.
    """
    named = {}
    several = len({source.folder for source in sources} - {None}) > 1
    for source in sources:
        top = source.folder.name if source.folder and several else ""
        if found := _NAMED.match(f"{top}/{source.name}".lower()):
            named[source] = _ROLES[found[2][:2]], re.sub(_NUMBERING, "", found[1] + found[3])
    trained = {rest for role, rest in named.values() if role == "train"}
    held = {rest for role, rest in named.values() if role != "train"}
    return {
        source: role
        for source, (role, rest) in named.items()
        if rest in trained and (rest in held or is_token_file(source.path))
    }


def _roles(texts: Sequence[str], fields: Sequence[str], encoding: str) -> dict[Source, str]:
    """Each file is "train", "val" or "test" in a set, or "spare", or else an ordinary "text"."""
    found = find_sources(texts)
    taken = suitable(found, fields, encoding)
    roles = _set_among(taken)
    homes = {source.path.absolute().parent for source in roles}
    is_held = set(roles.values()) - {"train"}
    for source in taken:  # what lies with a set, such as its raw text, is spare
        around = source.path.absolute().parents[: None if source.folder else 1]
        is_spare = is_held or (source.folder and not is_token_file(source.path))
        roles.setdefault(source, "spare" if is_spare and homes & set(around) else "text")
    return {source: roles.get(source, "spare") for source in found}


def _having(roles: dict[Source, str], *wanted: str) -> list[Source]:
    return [source for source, role in roles.items() if role in wanted]


def to_score(texts: Sequence[str], fields: Sequence[str], encoding: str) -> Sources:
    """For `eval` and `--val`. Of a set, they take the val files, or else the test files."""
    roles = _roles(texts, fields, encoding)
    best = next((role for role in ("val", "test") if role in roles.values()), "train")
    others = {"train", "test", "spare"} - {best}
    return Sources([], _having(roles, best, "text"), _having(roles, *others))


def _inode(source: Source) -> tuple[int, int]:
    status = source.path.stat()
    return status.st_dev, status.st_ino


def _content(source: Source, encoding: str) -> object:
    """The same for copies, however each was saved. A pipe can be read only once."""
    if is_token_file(source.path) or not source.path.is_file():
        return _inode(source)
    with blaming(source):
        return tuple(map(hash, read_text(source.path, encoding)))


def choose_sources(
    texts: Sequence[str], val: Sequence[str], fields: Sequence[str], encoding: str
) -> Sources:
    """Sort the files of a training command, whose template has these `fields`."""
    roles = _roles(texts, fields, encoding)
    train, held = _having(roles, "train", "text"), _having(roles, "val")
    if val:
        held = to_score(val, fields, encoding).val
        require(held, f"--val {val[0]} holds no files")
    trained = set(map(_inode, train))
    both = [source for source in held if _inode(source) in trained]
    problem = f"{listed(both)} is given both to train on and to validate on"
    require(not both, f"{problem}, so val_loss would be too good: keep it out of one")
    if train[1:]:  # a copy is read once
        firsts: dict[object, Source] = {}
        train = [s for s in train if firsts.setdefault(_content(s, encoding), s) is s]
    used = {source.path for source in train + held}
    return Sources(train, held, [s for s in roles if s.path not in used])


def note_tables(sources: list[Source]) -> None:
    """For files that are about to be read without a template."""
    if tables := [source for source in sources if suffix_of(source.path) in TABLES]:
        problem = f"{listed(tables)} will be read as plain text, with its field names and escapes"
        warn(f"{problem}; --template makes an example of each record")


def require_outside(out: Path, texts: Sequence[str]) -> None:
    for text in texts:
        inside = Path(os.path.realpath(out)).is_relative_to(os.path.realpath(text))
        require(not inside, f"{out} is inside the text, and would be read as text: move --out")


def require_tokens(corpus: Corpus, n: float, what: str = "the text") -> None:
    require(len(corpus) >= n, f"{what} has {len(corpus)} tokens, and needs at least {math.ceil(n)}")
