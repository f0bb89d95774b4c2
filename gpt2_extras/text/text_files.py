"""Text files, read in pieces."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from tpu_utils import UserError, require

CHUNK = 2**18  # text is handled in pieces of this size, so that memory holds little but tokens
_NOT_TEXT = (  # how PDFs, archives, office files and pictures begin
    rb"%PDF-|PK\x03\x04|\x1f\x8b|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|\(\xb5/\xfd|\xd0\xcf\x11\xe0"
    rb"|(?s:.{257})ustar *\x00|{\\rtf1|\x89PNG|\xff\xd8\xff"
)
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
    require(not re.match(_NOT_TEXT, head), f"{name} is not text: unpack it, or save it as .txt")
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


def read_text(path: Path, encoding: str, head_only: bool = False) -> Iterator[str]:
    with io.FileIO(path) as raw:
        yield from decode(raw, str(path), encoding, head_only)
