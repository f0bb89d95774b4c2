"""What to train on and what to validate on, and whether the two overlap."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tpu_utils import require

from ..system.console import warn
from .corpus import Corpus, Source, blaming, find_sources
from .folders import suitable
from .records import TABLES
from .text_files import CHUNK, suffix_of
from .token_files import is_token_file, open_tokens, require_plausible
from .tokenizer import Tokenizer

_ROLES = dict.fromkeys(["val", "valid", "validation", "dev"], "val")
_ROLES |= {"train": "train", "training": "train", "test": "test"}
# Source files. A train.py is not one to train on.
_CODE = """.py .pyi .ipynb .sh .c .h .cc .cpp .hpp .cu .cs .go .java .kt .js .jsx .ts .tsx .jl .lua
    .m .php .pl .r .rb .rs .scala .sql .swift .toml .yaml .yml""".split()
NEWEST = 5  # the format of the run folder. A run keeps the choice of files with which it began.
_PASSAGES = 1000  # sought from the validation text, evenly spread
_PIECES = 512  # searched of the training text, at most: all of it up to 134M tokens
_CLEAR_SHARE = 0.05


@dataclass(frozen=True)
class Sources:
    """A run's files. With none to validate on, it takes the last tenth of the others."""

    train: list[Source]
    val: list[Source] = field(default_factory=list)
    left_out: list[Source] = field(default_factory=list)
    format_1: bool = False  # all files are joined, whatever their names

    def token_files(self) -> list[Source]:
        return [source for source in self.train + self.val if is_token_file(source.path)]


def listed(sources: Sequence[Source]) -> str:
    names = [str(source.path) for source in sources]
    if len(names) > 4:
        return f"{names[0]} to {names[-1]} ({len(names)} files)"
    return ", ".join(names)


def _roles(sources: list[Source], began: int) -> dict[Source, str]:
    """The role that a word in its name gives a file: the last. A lone folder's name gives none.

    A run that `began` before format 4 knew only token files' own names, and neither dev nor test.
    """
    roles: dict[Source, str] = {}
    several = len({source.folder for source in sources} - {None}) > 1
    for source in sources:
        top = source.folder.parent if source.folder and several else source.folder
        name = str(source.path.relative_to(top or source.path.parent)).lower()
        if began >= 5 and suffix_of(source.path) in _CODE:
            name = os.path.dirname(name)
        if began < 4:
            name = re.sub("dev|test", "x", source.path.stem.lower()) * is_token_file(source.path)
        for word in re.findall("[a-z]+", name):
            roles |= {source: _ROLES[word]} if word in _ROLES else {}
    suffixes = {source.path.suffix for source in roles}
    alike = [source for source in sources if source.path.suffix in suffixes]
    return roles if began < 4 or len(alike) <= 2 * len(roles) else {}  # or they are only titles


def sort_by_name(sources: list[Source], began: int = NEWEST) -> Sources:
    """Use train, val and test files as a set, and leave out what lies with it, such as raw text.

    Token files to train on, with no others, still have their folder's texts left out.
    """
    roles = _roles(sources, began)
    kinds = set(roles.values())
    if "train" not in kinds or (len(kinds) == 1 and not any(is_token_file(s.path) for s in roles)):
        return Sources(sources)
    homes = {source.path.absolute().parent for source in roles}
    sorted_out = Sources([])
    for source in sources:
        path, role = source.path.absolute(), roles.get(source)
        around = {path.parent}
        if source.folder:  # what lies deeper in the set's folder was not asked for by name either
            around = {p for p in path.parents if p.is_relative_to(source.folder.absolute())}
        is_spare = len(kinds) > 1 or (source.folder and not is_token_file(path))
        if role == "val":
            sorted_out.val.append(source)
        elif role == "test" or (not role and is_spare and around & homes):
            sorted_out.left_out.append(source)
        else:
            sorted_out.train.append(source)
    return sorted_out


def note_tables(sources: list[Source]) -> None:
    """For files that are about to be read without a template."""
    if tables := [source for source in sources if suffix_of(source.path) in TABLES]:
        problem = f"{listed(tables)} will be read as plain text, with its field names and escapes"
        warn(f"{problem}; --template makes an example of each record")


def _check_early(sources: list[Source]) -> None:
    """What can be told before a tokenizer is fetched and the texts are read."""
    texts = [source for source in sources if not is_token_file(source.path)]
    for source in sources:
        if is_token_file(source.path):
            with blaming(source):
                file = open_tokens(source.path)
                require_plausible(file)
                if texts and source.folder:
                    head = file.map()[:1024].tobytes()
                    is_text = re.fullmatch(rb"[\t\n\r -~]*", head)
                    require(not is_text, f"{source.path} is named as a token file, but holds text")


def _inode(source: Source) -> tuple[int, int]:
    status = source.path.stat()
    return status.st_dev, status.st_ino


def _sorted_files(
    texts: Sequence[str], began: int, fields: Sequence[str], encoding: str
) -> tuple[list[Source], Sources]:
    """The files that suit a template of these `fields`, and all the files by their roles."""
    found = find_sources(texts)
    taken = suitable(found, fields, encoding) if began >= 5 else found
    named = sort_by_name(taken, began)
    named.left_out.extend(sorted(set(found) - set(taken), key=lambda source: source.path))
    return taken, named


def _for_scoring(texts: Sequence[str], began: int, fields: Sequence[str], encoding: str) -> Sources:
    taken, named = _sorted_files(texts, began, fields, encoding)
    roles = _roles(taken, began)
    val = named.val or [source for source in named.left_out if roles.get(source) == "test"]
    scored = val + [source for source in named.train if not (val and source in roles)]
    return Sources(
        [], scored, sorted({*taken, *named.left_out} - set(scored), key=lambda source: source.path)
    )


def files_to_score(
    texts: Sequence[str], fields: Sequence[str] = (), encoding: str = "utf-8"
) -> list[Source]:
    """The files of `eval`. Of a set, those are the val files, or else the test files."""
    sources = _for_scoring(texts, NEWEST, fields, encoding)
    _check_early(sources.val)
    if sources.left_out:
        warn(f"scoring {listed(sources.val)}, and leaving out {listed(sources.left_out)}")
    return sources.val


def require_outside(out: Path, texts: Sequence[str]) -> None:
    for text in texts:
        inside = Path(os.path.realpath(out)).is_relative_to(os.path.realpath(text))
        require(not inside, f"{out} is inside the text, and would be read as text: move --out")


def choose_sources(
    texts: Sequence[str],
    val: Sequence[str],
    began: int,
    fields: Sequence[str] = (),
    encoding: str = "utf-8",
) -> Sources:
    """Sort the files of a training command, as the format in which the run `began` does."""
    if began == 1:
        require(not val, "this run validates on its last tenth: drop --val, or use another --out")
        return Sources(find_sources(texts), format_1=True)
    _, sources = _sorted_files(texts, began, fields, encoding)
    if val:
        named = _for_scoring(val, began, fields, encoding)
        raw = [source for source in sources.left_out if not _roles([source], began)]
        if set(map(_inode, named.val)) & set(map(_inode, raw)):
            warn("--val lies with the train files; if they were made from it, val_loss is too good")
        used = set(map(_inode, sources.train + named.val))
        unused = dict.fromkeys(sources.val + sources.left_out + named.left_out)
        sources = Sources(sources.train, named.val, [s for s in unused if _inode(s) not in used])
        require(named.val, f"--val {val[0]} holds no files")
    trained = set(map(_inode, sources.train))
    both = [source for source in sources.val if _inode(source) in trained]
    problem = f"{listed(both)} is given both to train on and to validate on"
    require(not both, f"{problem}, so val_loss would be too good: keep it out of one")
    _check_early(sources.train + sources.val)
    return sources


def require_tokens(corpus: Corpus, n: int, what: str = "the text") -> None:
    require(len(corpus) >= n, f"{what} has {len(corpus)} tokens, and needs at least {n}")


def note_licence(corpus: Corpus) -> None:
    """For a text whose end is scored. Project Gutenberg's books end in pages of English."""
    tail = corpus.read(max(0, len(corpus) - 2**15), len(corpus))
    if re.search(
        rb"\*\*\* ?END OF TH(E|IS) PROJECT GUTENBERG", corpus.tokenizer.to_bytes(tail), re.I
    ):
        problem = "the text ends in Project Gutenberg's licence, so its score is partly of that"
        warn(f"{problem}: delete all from the line that begins with *** END OF")


def read_split(
    sources: Sources, tokenizer: Tokenizer, encoding: str, n_ctx: int
) -> tuple[Corpus, Corpus, dict[str, str]]:
    """The text to train on, that to validate on, and fingerprints for a resume to know them by."""
    note_tables(sources.train + sources.val)
    text = Corpus(sources.train, tokenizer, encoding, format_1=sources.format_1)
    identity = {"the text": text.fingerprint()}
    if not sources.val:
        require_tokens(text, max(11, math.ceil((n_ctx + 1) / 0.9)))
        note_licence(text)
        cut = len(text) * 9 // 10
        return text.section(0, cut), text.section(cut, None), identity
    val = Corpus(sources.val, tokenizer, encoding)
    require_tokens(text, n_ctx + 1)
    require_tokens(val, 2, "the validation text")
    note_licence(val)
    identity["the validation text"] = val.fingerprint()
    problem = f"{listed(sources.val)} is a copy of the training text, so val_loss would be too good"
    require(len(set(identity.values())) == 2, f"{problem}: validate on another")
    return text, val, identity


def _hashes(ids: np.ndarray, length: int) -> np.ndarray:
    """One for each passage of `length` ids, a power of two. It wraps around at 2**64."""
    hashes, width = ids.astype(np.uint64), 1
    while width < length:  # join the hashes of two halves
        left = hashes[..., :-width] * np.uint64(0x9E3779B97F4A7C15 + 2 * width)
        hashes, width = (left ^ (left >> np.uint64(29))) + hashes[..., width:], 2 * width
    return hashes


def shared_part(train: Corpus, val: Corpus) -> float:
    """The share of the passages of `val` that are in `train` too, as when a file was copied."""
    length = 32 if train.tokenizer.ranks else 128  # about 25 words
    if len(val) < length:
        return 0.0
    starts = np.linspace(0, len(val) - length, min(_PASSAGES, len(val) // length)).astype(np.int64)
    sought = _hashes(np.asarray(val[starts[:, None] + np.arange(length)]), length)[:, 0]
    found, may_be_sought = np.zeros(len(sought), bool), np.zeros(2**20, bool)
    may_be_sought[(sought % 2**20).astype(np.intp)] = True
    for start in range(0, len(train) - length + 1, max(CHUNK, len(train) // _PIECES)):
        hashes = _hashes(train.read(start, start + CHUNK + length - 1), length)
        found |= np.isin(sought, hashes[may_be_sought[(hashes % 2**20).astype(np.intp)]])
    return float(found.mean())


def leak_warning(share: float, what: str = "text was", remedy: str = "") -> str:
    """Empty unless `share` is more than texts of one kind have in common."""
    problem = f"warning: {share:.0%} of the validation {what} found in training too"
    remedy = remedy or "look for a text that is given twice"
    return f"{problem}, so val_loss is too good: {remedy}" if share >= _CLEAR_SHARE else ""
