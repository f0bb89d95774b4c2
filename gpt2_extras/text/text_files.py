"""Text files, read in pieces."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from tpu_utils import UserError, require

from .formats import why_not_text

CHUNK = 2**18  # text is handled in pieces of this size, so that memory holds little but tokens
_MARKED = "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8"  # the longer marks first


def _is_utf8_beyond_ascii(file: BinaryIO, head_only: bool) -> bool:
    """Plain ASCII does not count: UTF-16 without a mark looks like it."""
    chunks = islice(iter(partial(file.read, CHUNK), b""), 1 if head_only else None)
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        is_ascii = [decoder.decode(chunk).isascii() for chunk in chunks]
        decoder.decode(b"", final=not head_only)
    except UnicodeError:
        return False
    finally:
        file.seek(0)
    return not all(is_ascii)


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


def decode(raw: Any, name: str, encoding: str, head_only: bool = False) -> Iterator[str]:
    """A binary file's text, with plain newlines. A byte order mark or UTF-8 wins over `encoding`.

    Runs of format 1 looked for UTF-8 in the `head_only`, and must get their text again.
    """
    file: Any = io.BufferedReader(raw, CHUNK)
    head = file.peek()
    problem = why_not_text(head, name)
    require(not problem, problem)
    remedy = "name its --encoding (gbk, cp1252, utf-16-le)"
    if marked := [codec for codec in _MARKED if head.startswith("\ufeff".encode(codec))]:
        encoding, remedy = marked[0], "its byte order mark says that it is, so mend it"
    elif encoding != "utf-8":
        file = file if file.seekable() else io.BytesIO(file.read())  # a pipe is read only once
        encoding = "utf-8" if _is_utf8_beyond_ascii(file, head_only) else encoding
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


def read_text(path: Path, encoding: str, head_only: bool = False) -> Iterator[str]:
    with _unpacked(path) as file:
        yield from decode(file, str(path), encoding, head_only)
