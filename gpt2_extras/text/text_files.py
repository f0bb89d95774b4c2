"""Text files, read in pieces."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from tpu_utils import UserError, require

from ..system.files import require_no_pointer
from .formats import why_not_text

CHUNK = 2**18  # text is handled in pieces of this size, so that memory holds little but tokens
START = r"\*\*\* ?START OF TH(?:E|IS) PROJECT GUTENBERG[^*]{0,999}\*\*\*\n*"
END = r"\*\*\* ?END OF TH(?:E|IS) PROJECT GUTENBERG"
_FIRST_WORDS = r"(?:The Project Gutenberg (?i:e-?book|e-?text)|Project Gutenberg's) "
_LAST_WORDS = r"to\s+hear\s+about\s+new\s+eBooks\.\s*"
# Only what is surely theirs: the header from its first words, and the licence up to its last.
LICENCE = (
    rf"(?s)(?:\ufeff?{_FIRST_WORDS}(?:(?!{_FIRST_WORDS}).){{0,4096}}?)?{START}"
    rf"|{END}(?:(?:(?!{START}).){{0,32768}}?{_LAST_WORDS}|[^\n]*\n*)"
)


def _whole_words(reader: io.TextIOWrapper) -> Iterator[str]:
    """The text in pieces that end where words do, so that cutting changes no token."""
    text = reader.read(CHUNK).removeprefix("\ufeff")
    while text:
        more = reader.read(CHUNK)
        # Cut after the last word, or else before the last <|endoftext|>, if that is near.
        words = re.match(r"(?s).*\S(?=[ \n])|.+(?=<\|)", text) if more else None
        cut = words.end() if words and words.end() > len(text) - CHUNK else len(text)
        yield text[:cut]
        text = text[cut:] + more


def decode(raw: Any, name: str, encoding: str) -> Iterator[str]:
    """A binary file's text, with plain newlines. With no `encoding`, it is UTF-8 or has a mark."""
    file = io.BufferedReader(raw, CHUNK)
    require_no_pointer(file.peek(), name)
    problem = why_not_text(file.peek(), name)
    require(not problem, problem)
    marked = json.detect_encoding(file.peek())  # a name with -le or -be is only a guess from NULs
    encoding = encoding or (marked if marked in ("utf-16", "utf-32") else "utf-8")
    remedy = "give --encoding the encoding that it was saved in"
    wrong = f"{name} is not text in {encoding}"
    try:
        reader = io.TextIOWrapper(file, encoding)
        for text in _whole_words(reader):
            require("\0" not in text, f"{wrong}: {remedy}, or remove its NULs")
            yield text
    except UnicodeDecodeError as error:
        byte = f"byte 0x{error.object[error.start]:02x}"
        if file.seekable():  # the decoder was given the bytes just before where we stand
            byte += f" at offset {file.tell() - len(error.object) + error.start}"
        raise UserError(f"{wrong} ({byte}): {remedy}") from None
    except (UnicodeError, LookupError):
        raise UserError(f"{wrong}: {remedy}") from None


def suffix_of(path: Path) -> str:
    """Of the file as it is once unpacked: ".csv" for data.CSV.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def _unpacked(path: Path) -> Iterator[Any]:
    with open(path, "rb") as file:
        try:
            yield gzip.GzipFile(fileobj=file) if file.peek().startswith(b"\x1f\x8b") else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{path} is a damaged gzip file ({error}): fetch it again") from None


def first_bytes(path: Path) -> bytes:
    with _unpacked(path) as file:
        return file.read(1024)


def read_text(path: Path, encoding: str) -> Iterator[str]:
    with _unpacked(path) as file:
        yield from decode(file, str(path), encoding)


def without(licence: str, pieces: Iterator[str]) -> Iterator[tuple[str, int]]:
    """Each piece without the matches of this pattern, and how many it had."""
    text = ""
    for piece in chain(pieces, [""]):
        text += piece
        if piece and "gutenberg" in text[-(2**16) :].lower():  # it may go on in the next piece
            continue
        yield re.subn(licence, "", text) if "GUTENBERG" in text else (text, 0)
        text = ""
