"""Which files to train on, and which to validate on, as their names say."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tpu_utils import require

from ..system.console import warn
from .corpus import Source, blaming, find_sources, listed
from .folders import suitable
from .records import TABLES
from .text_files import read_text, suffix_of
from .token_files import is_token_file

Roles = dict[Source, str]  # "train", "val" or "test" in a set; else "text", or "spare" if left out
_ROLE = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing|[-_]?val)?)|(?P<test>test(?:ing)?)"
    r"|(?P<val>val(?:id|idation)?|dev|eval|h[eo]ld[-_ ]?out))(?:set|data)?(?![a-z])"
)
_FILLERS = set("set data text txt md raw gz of".split())  # words that tell no two names apart
_ABOUT_THE_DATA = re.compile(r"(?i)(read.?me|licen[cs]e|copying|citation|dataset_(info|dict))")
SCRIPTS = """.py .pyi .ipynb .sh .bash .bat .ps1 .c .h .cc .cpp .hpp .cu .cs .go .java .kt .js .jsx
    .ts .tsx .jl .lua .m .php .pl .r .rb .rs .scala .sql .swift .toml .yaml .yml""".split()


class Sources(NamedTuple):
    """A run's files. With none to validate on, it takes the last tenth of the others."""

    train: list[Source]
    val: list[Source]
    left_out: list[Source]
    doubtful: list[Source] = []  # their names do not say whether they are to be trained on
    by_name: Roles = {}  # the set alone, if those are not

    def token_files(self) -> list[Source]:
        return [source for source in self.train + self.val if is_token_file(source.path)]


def _spaced(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()


def _role(name: str) -> str:
    """That of its last word that has one."""
    return ["", *(str(word.lastgroup) for word in _ROLE.finditer(_spaced(name)))][-1]


def _other_words(source: Source) -> frozenset[str]:
    rest = _ROLE.sub(" ", _spaced(source.path.name))
    return frozenset(re.findall("[a-z]{2,}", rest)) - _FILLERS


def _named(sources: list[Source]) -> tuple[Roles, set[Source]]:
    """The roles that names give, and the files that may only seem to be named for holding out.

    Folders that form a set decide, or else a file's own name. A folder that all share says nothing.
    """
    paths = [[(s.folder or s.path.parent).name, *s.name.split("/")[:-1]] for s in sources]
    shared = len(os.path.commonprefix(paths))
    of_folders = [_role("/".join(path[shared:])) for path in paths]
    is_by_folder, is_sorted = {"train"} < set(of_folders) - {""}, all(of_folders)
    roles, words = {}, {}
    for source, role in zip(sources, of_folders, strict=True):
        if suffix_of(source.path) in SCRIPTS:  # a project has a train.py, and a folder test/
            role = role if is_sorted else ""
        elif (own := _role(source.path.name)) and not (role and is_by_folder):
            role, words[source] = own, _other_words(source)
        if role:
            roles[source] = role
    trained = {words.get(source, frozenset()) for source in having(roles, "train")}

    def may_be_a_title(source: Source) -> bool:
        own = words.get(source)
        if not own or suffix_of(source.path) in (*TABLES, ".bin", ".npy"):
            return False
        if "the" in own:
            return own not in trained or own == {"the"}
        return own not in trained and frozenset() not in trained

    roles = roles if trained else {}
    return roles, set(filter(may_be_a_title, having(roles, "val", "test")))


def _beside(roles: Roles, others: list[Source]) -> Roles:
    """The roles of the files that are not of the set."""
    homes = {s.path.absolute().parent for s in having(roles, "train") if is_token_file(s.path)}
    is_whole = len(set(roles.values())) > 1
    folders = {source.folder for source in roles if is_whole} - {None}
    is_project = sum(suffix_of(source.path) in SCRIPTS for source in others) > len(roles)

    def role(source: Source) -> str:
        around = source.path.absolute().parents[: None if source.folder else 1]
        if homes & set(around) and not is_token_file(source.path) and (is_whole or source.folder):
            return "spare"  # the raw text of token files
        if is_whole and _ABOUT_THE_DATA.match(source.path.name):
            return "spare"
        if source.folder not in folders:
            return "text"
        return "spare" if suffix_of(source.path) in SCRIPTS and not is_project else "doubtful"

    return {source: role(source) for source in others}


def having(roles: Roles, *wanted: str) -> list[Source]:
    return [source for source, role in roles.items() if role in wanted]


def _roles(texts: Sequence[str], fields: Sequence[str], encoding: str) -> tuple:
    """Each file's role, the doubtful files, and the set if all of their names count."""
    found = find_sources(texts)
    taken = suitable(found, fields, encoding)
    named, unsure = _named(taken)
    in_tokens = {role for source, role in named.items() if is_token_file(source.path)}
    named = {s: role for s, role in named.items() if is_token_file(s.path) or role not in in_tokens}
    unsure &= set(named)
    sure = {source: role for source, role in named.items() if source not in unsure}
    others = [source for source in taken if source not in sure]
    roles = dict.fromkeys(found, "spare") | sure | _beside(sure, others)
    unsure -= {s for s in having(named, "test") if re.search("The(?![a-z])", s.path.name)}  # titles
    times = Counter(source.path.absolute() for source in found)  # twice means: train on it
    doubtful = [s for s in {*unsure, *having(roles, "doubtful")} if times[s.path.absolute()] < 2]
    return roles, sorted(doubtful), named


def to_score(texts: Sequence[str], fields: Sequence[str], encoding: str) -> Sources:
    """For `eval` and `--val`. Of a set, they take the val files, or else the test files."""
    roles = _roles(texts, fields, encoding)[0]
    best = next((role for role in ("val", "test") if role in roles.values()), "train")
    others = set(roles.values()) - {best, "text"}
    return Sources([], having(roles, best, "text"), having(roles, *others))


def _inode(source: Source) -> tuple[int, int]:
    status = source.path.stat()
    return status.st_dev, status.st_ino


def _content(source: Source, encoding: str) -> object:
    """The same for copies, however each was saved. A pipe can be read only once."""
    if is_token_file(source.path) or not source.path.is_file():
        return _inode(source)
    with blaming(source):
        return tuple(map(hash, read_text(source.path, encoding)))


def without_copies(sources: list[Source], encoding: str) -> list[Source]:
    firsts: dict[object, Source] = {}
    if len(sources) == 1:
        return sources
    return [s for s in sources if firsts.setdefault(_content(s, encoding), s) is s]


def choose_sources(
    texts: Sequence[str], val: Sequence[str], fields: Sequence[str], encoding: str
) -> Sources:
    """Sort the files of a training command, whose template has these `fields`."""
    roles, doubtful, named = _roles(texts, fields, encoding)
    train, held = having(roles, "train", "text"), having(roles, "val")
    if val:
        held = to_score(val, fields, encoding).val
        require(held, f"--val {val[0]} holds no files")
    held_files = set(map(_inode, held))
    both = [source for source in train if _inode(source) in held_files]
    problem = f"{listed(both)} is given both to train on and to validate on"
    require(not both, f"{problem}, so val_loss would be too good: keep it out of one")
    train = without_copies(train, encoding)
    used = {source.path for source in train + held}
    doubtful = [source for source in doubtful if _inode(source) not in held_files]
    return Sources(train, held, [s for s in roles if s.path not in used], doubtful, named)


def note_tables(sources: list[Source]) -> None:
    """For files that are about to be read without a template."""
    if tables := [source for source in sources if suffix_of(source.path) in TABLES]:
        problem = f"{listed(tables)} will be read as plain text, with its field names and escapes"
        warn(f"{problem}; --template makes an example of each record")


def require_outside(out: Path, texts: Sequence[str]) -> None:
    for text in texts:
        inside = Path(os.path.realpath(out)).is_relative_to(os.path.realpath(text))
        require(not inside, f"{out} is inside the text, and would be read as text: move --out")
