"""Text files and token files as one row of ids."""

from __future__ import annotations

import array
import copy
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tpu_utils import UserError, require

from ..system.console import progress, warn
from .text_files import CHUNK, LICENCE, read_text, without
from .token_files import TokenFile, is_token_file, open_tokens
from .tokenizer import Tokenizer

_OPEN_FILES = 104  # for two corpora within a Mac's 256, and all of FineWeb's shards


class Source(NamedTuple):
    """A file, and the folder in which it was found if it was not named itself."""

    path: Path
    folder: Path | None = None

    @property
    def name(self) -> str:
        """Its path from that folder on."""
        return self.path.relative_to(self.folder or self.path.parent).as_posix()


def listed(sources: Sequence[Source]) -> str:
    names = [str(source.path) for source in sources]
    if len(names) > 4:
        return f"{names[0]} to {names[-1]} ({len(names)} files)"
    return ", ".join(names)


def _below(path: Path, above: tuple[str, ...] = ()) -> Iterator[Path]:
    broken = f"{path} is a link that leads nowhere or in a loop: remove it"
    require(os.path.exists(path), broken)
    if not path.is_dir():
        yield path
        return
    real = os.path.realpath(path)
    require(real not in above, f"{path} is a link in a loop, back to {real}: remove it")
    for child in sorted(path.glob("[!.]*")):
        yield from _below(child, (*above, real))


def find_sources(paths: Iterable[str | Path | Source]) -> list[Source]:
    """The files among and below `paths`, in order of name, without the hidden ones."""
    sources = []
    for path in paths:
        if isinstance(path, Source):
            sources.append(path)
            continue
        missing = f"there is no file '{path}' (the commands are train, sample, eval and compare)"
        require(os.path.lexists(path), missing)
        folder = Path(path) if os.path.isdir(path) else None
        sources += [Source(file, folder) for file in _below(Path(path))]
    return sources


@contextmanager
def blaming(source: Source) -> Iterator[None]:
    """A folder's file that cannot be used may not have been meant at all."""
    try:
        yield
    except UserError as error:
        if source.folder is None:
            raise
        remedy = f"move it out of {source.folder}, or name the other files one by one"
        raise UserError(f"{error}; or if it is not meant to be read, {remedy}") from None


class Corpus:
    """Text files, folders of them and token files, as one long row of token ids.

    Like an array it has a length, can be sliced, and takes an array of positions as an index.
    """

    def __init__(
        self,
        paths: str | Path | Iterable[str | Path | Source],
        tokenizer: Tokenizer,
        encoding: str = "",
        licence: str = LICENCE,  # a pattern for what to leave out of a text
    ) -> None:
        self.tokenizer, self._licence = tokenizer, licence
        self.licensed: dict[Source, int] = {}  # the files that had one
        self._parts: list[np.ndarray | TokenFile] = []
        self._map = lru_cache(_OPEN_FILES)(TokenFile.map)
        sources = find_sources([paths] if isinstance(paths, str | os.PathLike) else paths)
        in_turn = progress("reading files", sources, len(sources))
        for are_tokens, group in groupby(in_turn, lambda source: is_token_file(source.path)):
            if are_tokens:
                self._parts += map(self._open, group)
            else:
                self._parts.append(self._encode(group, encoding))
        self._edges = np.cumsum([0, *map(len, self._parts)])
        self._span = range(self._edges[-1])  # which of all those tokens this corpus stands for

    def _open(self, source: Source) -> TokenFile:
        with blaming(source):
            return open_tokens(source.path)

    def _text(self, source: Source, encoding: str) -> Iterator[str]:
        for text, cuts in without(self._licence, read_text(source.path, encoding)):
            if cuts:
                self.licensed[source] = cuts
            yield text

    def _encode(self, sources: Iterable[Source], encoding: str) -> np.ndarray:
        ids = array.array("H" if self.tokenizer.n_vocab <= 2**16 else "I")  # it grows in place
        for source in sources:
            pieces = filter(None, self._text(source, encoding))
            count = source.path.stat().st_size / CHUNK
            with blaming(source):
                for i, text in enumerate(progress(f"reading {source.path}", pieces, count)):
                    if i == 0 and (ids or self._parts):
                        ids.append(self.tokenizer.end)  # between documents
                    ids.fromlist(self.tokenizer.encode(text))
        return np.asarray(ids)

    def __len__(self) -> int:
        return len(self._span)

    def _from_part(self, number: int, positions: np.ndarray) -> np.ndarray:
        """A token file's ids are checked, since JAX would not check them."""
        part = self._parts[number]
        positions = positions + (self._span.start - self._edges[number])
        if not isinstance(part, TokenFile):
            return part.take(positions)
        ids, n_vocab = self._map(part)[positions], self.tokenizer.n_vocab
        worst = ids.min() if ids.min() < 0 else ids.max()
        problem = f"{part.path} has id {worst}, beyond the vocabulary of {n_vocab}"
        require(0 <= worst < n_vocab, f"{problem}: name its own with --tokenizer, or leave it out")
        return ids

    def _take(self, positions: np.ndarray) -> np.ndarray:
        if not positions.size:
            return positions.astype(np.int32)
        if not 0 <= positions.min() <= positions.max() < len(self):
            raise IndexError(f"positions must be from 0 to {len(self) - 1}")
        if len(self._parts) == 1:
            return self._from_part(0, positions).astype(np.int32)
        flat, ids = positions.ravel(), np.empty(positions.size, np.int32)
        numbers = np.searchsorted(self._edges - self._span.start, flat, "right") - 1
        changes = np.flatnonzero(np.diff(numbers)) + 1
        for begin, end in pairwise([0, *changes, len(flat)]):  # each stretch lies in one part
            ids[begin:end] = self._from_part(numbers[begin], flat[begin:end])
        return ids.reshape(positions.shape)

    def __getitem__(self, index: slice | int | np.ndarray) -> Corpus | np.ndarray:
        """A slice is another corpus, and reads nothing. Positions give their ids."""
        if not isinstance(index, slice):
            return self._take(np.asarray(index))
        require(index.step in (None, 1), "a slice of a corpus cannot have a step")
        return self.section(index.start, index.stop)

    def section(self, start: int | None, stop: int | None) -> Corpus:
        """self[start:stop]"""
        section = copy.copy(self)
        section._span = self._span[start:stop]
        return section

    def read(self, start: int, stop: int) -> np.ndarray:
        """The tokens from `start` up to `stop`."""
        return self._take(np.arange(start, min(stop, len(self))))

    def fingerprint(self) -> str:
        """The length and a checksum: of everything, or of 256 even samples past 67M tokens."""
        checksum = 0
        for start in range(0, len(self), max(CHUNK, len(self) // 256)):
            checksum = zlib.crc32(self.read(start, start + CHUNK).data, checksum)
        return f"{len(self):,} tokens with checksum {checksum:08x}"


def read_corpus(sources: Sequence[Source], tokenizer: Tokenizer, encoding: str) -> Corpus:
    """For a command, which says what it has left out."""
    corpus = Corpus(sources, tokenizer, encoding)
    if books := listed([*corpus.licensed]):
        warn(f"leaving out Project Gutenberg's header and licence in {books}")
    return corpus


def require_tokens(corpus: Corpus, n: float, what: str = "the text") -> None:
    require(len(corpus) >= n, f"{what} has {len(corpus)} tokens, and needs at least {math.ceil(n)}")


def raw_checksum(texts: Iterable[str]) -> str:
    """Of the bytes of all these files, whatever their names, their roles and their reading.

    Past 67 MB in all, it takes 256 even samples, and each file's size and start. A pipe has none.
    """
    paths = [source.path for source in find_sources(texts)]
    if not all(map(Path.is_file, paths)):
        return ""
    sizes = [path.stat().st_size for path in paths]
    stride, checksums = max(CHUNK, sum(sizes) // 256), []
    for path, size in zip(paths, sizes, strict=True):
        checksum = size
        with open(path, "rb") as file:
            for start in range(0, size, stride):
                file.seek(start)
                checksum = zlib.crc32(file.read(CHUNK), checksum)
        checksums.append(checksum)
    return f"{sum(sizes):,} bytes with checksum {zlib.crc32(str(sorted(checksums)).encode()):08x}"
