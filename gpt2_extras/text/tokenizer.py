"""GPT-2's byte-level byte-pair encoding."""

import codecs
import heapq
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from tpu_utils import require

END_OF_TEXT = "<|endoftext|>"

# GPT-2's files spell every byte as a visible character: itself, or else one from U+0100 on.
_HIDDEN = [*range(33), *range(127, 161), 173]
ALPHABET = [chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte) for byte in range(256)]
_BYTE_OF = {character: byte for byte, character in enumerate(ALPHABET)}


def _word_pattern(text: str, lone_digits: bool) -> re.Pattern[str]:
    """How GPT-2 cuts text: runs of letters, digits or signs, each with the space before it."""
    # `re` has no class for Unicode's letters or numbers, so list those that are in this text.
    foreign = "".join(sorted(c for c in set(text) if not c.isascii()))
    letter = "a-zA-Z" + "".join(c for c in foreign if c.isalpha())
    digit = "0-9" + "".join(c for c in foreign if c.isnumeric() and not c.isalpha())
    space = "\t-\r " + "".join(c for c in foreign if c.isspace())
    number, apart = (f"[{digit}]", digit) if lone_digits else (f" ?[{digit}]+", "")
    runs = f" ?[{letter}]+|{number}| ?[^{space}{letter}{digit}]+"
    return re.compile(f"'s|'t|'re|'ve|'m|'ll|'d|{runs}|[{space}]+(?![^{space}{apart}])|[{space}]+")


class Tokenizer:
    """GPT-2's byte-pair encoding. With no arguments there are no merges, and a token is a byte."""

    def __init__(
        self,
        vocab: dict[str, int] | None = None,
        merges: Iterable[Sequence[str]] = (),  # pairs of tokens, the first to merge first
        added: dict[str, int] | None = None,  # texts that are one token wherever they stand
        end_text: str = END_OF_TEXT,
        roles: dict[str, Any] | None = None,  # Hugging Face's special tokens: {"pad_token": text}
        lone_digits: bool = False,  # first cut the text around every digit
    ) -> None:
        self.lone_digits = lone_digits
        self.vocab = vocab or {**_BYTE_OF, end_text: 256}
        self.end = (self.vocab | (added or {}))[end_text]
        self.added = {end_text: self.end} | (added or {})
        self.roles = roles or {f"{role}_token": end_text for role in ("bos", "eos", "unk")}
        self.start = self.added.get(self.roles.get("bos_token") or end_text, self.end)
        self.ranks = {(left, right): rank for rank, (left, right) in enumerate(merges)}
        self._spelling = {i: token for token, i in self.vocab.items()}
        self._spelling |= {i: self._spell(text) for text, i in self.added.items()}
        self.n_vocab = max(self._spelling) + 1  # lowered for a model that lacks some added tokens
        self._encode_word = lru_cache(2**16)(self._merge)  # most words are common ones

    def arguments(self) -> tuple[Any, ...]:
        """Those that make this tokenizer again, in a form that fits in JSON."""
        end_text = next(text for text, i in self.added.items() if i == self.end)
        return self.vocab, list(self.ranks), self.added, end_text, self.roles, self.lone_digits

    def _spell(self, text: str) -> str:
        return text.encode(errors="surrogateescape").decode("latin-1").translate(ALPHABET)

    def _merge(self, word: str) -> list[int]:
        """Keep joining the best-ranked pair of neighbours. A heap keeps a long word fast."""
        known = filter(self.vocab.__contains__, self._spell(word))  # some lack a few rare bytes
        parts = [*known, ""]  # a part stays at the index of its first byte
        before = list(range(-1, len(parts)))
        heap: list[tuple[int, int, str, str]] = []

        def offer(i: int) -> None:
            pair = parts[i], parts[i + len(parts[i])]
            if pair in self.ranks:
                heapq.heappush(heap, (self.ranks[pair], i, *pair))

        for i in range(len(parts) - 1):
            offer(i)
        while heap:
            _, i, left, right = heapq.heappop(heap)
            if parts[i] == left and parts[i + len(left)] == right:  # or else the offer is stale
                parts[i], parts[i + len(left)] = left + right, ""
                before[i + len(parts[i])] = i
                offer(i)
                offer(before[i])
        return [self.vocab[part] for part in parts if part]

    def encode(self, text: str) -> list[int]:
        return self.encode_each([text])[0]

    def encode_each(self, texts: Sequence[str]) -> list[list[int]]:
        """Faster than `encode` on each of many short texts, since they share the patterns."""
        word = _word_pattern("".join(texts) if self.ranks else "", self.lone_digits)
        any_added = "|".join(map(re.escape, sorted(self.added, key=len, reverse=True)))
        return [self._encode_pieces(re.split(f"({any_added})", text), word) for text in texts]

    def _encode_pieces(self, pieces: list[str], word: re.Pattern[str]) -> list[int]:
        ids = []
        for piece in pieces:
            if piece in self.added:
                problem = f"the text holds {piece}, for which the model has no embedding"
                require(self.added[piece] < self.n_vocab, f"{problem}: remove it from the text")
                ids.append(self.added[piece])
            elif self.ranks:
                ids += chain.from_iterable(map(self._encode_word, word.findall(piece)))
            else:  # nothing merges, so where words end makes no difference
                ids += map(self.vocab.__getitem__, self._spell(piece))
        return ids

    def unused(self, n_vocab: int) -> list[int]:
        """The ids below `n_vocab` that stand for no token, as in a vocabulary that was padded."""
        return [i for i in range(n_vocab) if i not in self._spelling]

    def to_bytes(self, ids: Iterable[int]) -> bytes:
        """An id without a token is no bytes at all."""
        return bytes(_BYTE_OF[c] for i in ids for c in self._spelling.get(int(i), ""))

    def decode(self, ids: Iterable[int]) -> str:
        return self.to_bytes(ids).decode(errors="replace")

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Decode ids as they come. A token may end inside a character, which then waits."""
        return codecs.iterdecode((self.to_bytes([i]) for i in ids), "utf-8", "replace")
