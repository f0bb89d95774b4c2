"""Examples: each record is put into a template, and becomes a prompt and its answer."""

from __future__ import annotations

import array
import hashlib
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from tpu_utils import require

from ..system.console import alert, progress
from .corpus import Source, blaming, listed
from .records import read_records
from .text_files import CHUNK
from .token_files import is_token_file
from .tokenizer import Tokenizer

TO_FIT = "shorten them, or train with a larger --n-ctx"
_ESCAPES = {"{{": "{", "}}": "}", r"\n": "\n", r"\t": "\t", "\\\\": "\\"}


class Template:
    """A text with fields in braces. From its last field on, it is the answer."""

    def __init__(self, text: str) -> None:
        self.names: list[str] = []
        self._between = [""]  # the text before each field, and after the last
        for i, part in enumerate(re.split(r"(\{\{|\}\}|\\[nt\\]|\{[^{}]+\})", text)):
            if i % 2 and part not in _ESCAPES:
                self.names.append(part[1:-1].strip())
                self._between.append("")
            else:
                self._between[-1] += _ESCAPES.get(part, part)
        such_as = r'such as "Q: {question}\nA: {answer}" or "{line}"'
        require(self.names and all(self.names), f"--template must name fields in braces, {such_as}")

    @property
    def _spaces(self) -> str:
        """The template's own, before its last field."""
        before = self._between[-2]
        return before[len(before.rstrip(" ")) :]

    def fill(self, values: Sequence[str]) -> tuple[str, str]:
        """The prompt and the answer. A word's token begins with its space, so the answer has it.

        Only the template's spaces go there, or the right answer would depend on how a cell ends.
        """
        *given, last = values
        prompt = "".join(chain(*zip(self._between, [*given, ""], strict=False)))
        if self._spaces:
            prompt = prompt.rstrip(" ")
        return prompt, self._spaces + last + self._between[-1]

    def last_field(self, answer: str, end: str) -> str:
        """A sampled answer, without the template's own text around it."""
        return answer.removeprefix(self._spaces).removesuffix(_unended(self._between[-1], end))


def fields_of(template: str) -> list[str]:
    return Template(template).names if template else []


def _unended(answer: str, end: str) -> str:
    """Without an end token of its own. Every answer gets one, and a sample stops there."""
    while answer.rstrip().endswith(end):
        answer = answer.rstrip().removesuffix(end)
    return answer


_ENTRY = np.dtype(
    [
        ("number", np.int64),  # of its record, from 1
        ("start", np.int64),  # in `ids`
        ("prompt", np.int32),  # tokens before the answer
        ("length", np.int32),  # tokens in all, with the end-of-text
        ("hash", np.uint64),  # of the tokens
        ("prompt_hash", np.uint64),
    ]
)


@dataclass(frozen=True)
class Examples:
    """The ids of all examples end to end, and an entry for each. Only a batch is ever padded."""

    ids: np.ndarray
    entries: np.ndarray
    left_out: int  # for being too long

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: slice | np.ndarray) -> Examples:
        return replace(self, entries=self.entries[index])

    @property
    def n_tokens(self) -> int:
        return int(self.entries["length"].sum(dtype=np.int64))

    @property
    def width(self) -> int:
        """Of the longest row. The end-of-text is a target, and is never fed."""
        return int(self.entries["length"].max()) - 1

    def padded(self, most: int) -> int:
        """A width for all these rows. Each is compiled anew, so there are few: 32, 48, 64, 96..."""
        power = max(32, 1 << (self.width - 1).bit_length())
        return min(most, 3 * power // 4 if 32 < self.width <= 3 * power // 4 else power)

    @property
    def targets(self) -> np.ndarray:
        """How many each has."""
        return self.entries["length"] - self.entries["prompt"]

    def usual_room(self) -> int:
        """For the targets of nearly any one: a power of two. Rare long answers do not count."""
        most = int(np.quantile(self.targets, 0.99, method="higher"))
        return 1 << (most - 1).bit_length()

    def gains_by(self, room: int, width: int) -> bool:
        """Do the targets of each fit in `room` positions, and is that clearly less than a row?"""
        return self.targets.max() <= room <= 2 * width // 3

    def prompt_and_answer(self, i: int) -> tuple[np.ndarray, np.ndarray]:
        _, start, prompt, length, *_ = self.entries[i].tolist()
        return self.ids[start : start + prompt], self.ids[start + prompt : start + length - 1]

    def rows(self, index_b: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Inputs, and targets that are -1 outside the answer. An index past the end has none."""
        entry_b1 = self.entries.take(index_b, mode="clip")[:, None]
        position_t = np.arange(width + 1)
        ids_bt = self.ids.take(entry_b1["start"] + position_t, mode="clip").astype(np.int32)
        is_inside_bt = (position_t < entry_b1["length"]) & (index_b[:, None] < len(self))
        is_answer_bt = is_inside_bt & (position_t >= entry_b1["prompt"])
        return np.where(is_inside_bt, ids_bt, 0)[:, :-1], np.where(is_answer_bt, ids_bt, -1)[:, 1:]

    def first(self, tokens: int) -> Examples:
        """As many as have `tokens` tokens, and at least one. 0 is all."""
        fitting = (self.entries["length"].cumsum(dtype=np.int64) <= tokens).sum()
        return self[: max(1, fitting)] if tokens else self

    def sorted_by(self, field: str) -> Examples:
        return self[np.argsort(self.entries[field], kind="stable")]

    def units(self) -> np.ndarray:
        """For each example, what must stay on one side of a split: mostly, all with its prompt.

        A prompt with ten answers, or a tenth of them all, is a label. Its examples stand alone.
        """
        hashes, prompts = self.entries["hash"], self.entries["prompt_hash"]
        firsts = np.unique(hashes, return_index=True)[1]
        distinct, answers = np.unique(prompts[firsts], return_counts=True)
        labels = distinct[answers > min(9, len(firsts) // 10)]
        return np.where(np.isin(prompts, labels), hashes, prompts)

    def hold_out(self, units: np.ndarray) -> tuple[Examples, Examples]:
        """Those to train on, and a tenth of the distinct ones to validate on, in whole units."""
        distinct = units[np.unique(self.entries["hash"], return_index=True)[1]]
        require(len(distinct) > 1, "training needs 2 different examples: one is to validate on")
        # Units are taken as their last examples come by hash, and so large ones seldom.
        kinds, last, sizes = np.unique(distinct[::-1], return_index=True, return_counts=True)
        order = np.argsort(-last)
        count = max(1, (sizes[order].cumsum() <= len(distinct) // 10).sum())
        is_held = np.isin(units, kinds[order[:count]])
        return self[~is_held], self[is_held]

    def share_in(self, field: str, others: np.ndarray) -> float:
        return float(np.isin(self.entries[field], others).mean())

    def commonest(self) -> int:
        """How many have the commonest answer."""
        answers = Counter(self.prompt_and_answer(i)[1].tobytes() for i in range(len(self)))
        return max(answers.values())

    def fingerprint(self) -> str:
        checksum = zlib.crc32(self.entries["hash"].tobytes())
        return f"{len(self):,} examples with checksum {checksum:08x}"


def _in_chunks(records: Iterator[tuple[int, list[str]]]) -> Iterator[list[list[str]]]:
    """Enough to share the tokenizer's work, and few enough that their ids take little memory."""
    some, size = [], 0
    for _, values in records:
        some.append(values)
        size += 100 + sum(map(len, values))
        if size > CHUNK:
            yield some
            some, size = [], 0
    yield some


def _encoded(
    source: Source, template: Template, tokenizer: Tokenizer, encoding: str
) -> Iterator[tuple[list[int], list[int]]]:
    """The ids of each prompt, as `sample` would feed it, and of its answer."""
    with blaming(source):
        require(not is_token_file(source.path), f"{source.path} holds tokens: drop --template")
        end = tokenizer.decode([tokenizer.end])
        empty = 0
        for some in _in_chunks(read_records(source.path, encoding, template.names)):
            empty += sum(not values[-1].strip() for values in some)
            pairs = [(prompt, _unended(answer, end)) for prompt, answer in map(template.fill, some)]
            ids = tokenizer.encode_each(list(chain(*pairs)))
            for prompt, answer in zip(ids[::2], ids[1::2], strict=True):
                yield prompt or [tokenizer.start], [*answer, tokenizer.end]
    if empty:
        alert(f"the answer, {template.names[-1]!r}, is empty in {empty:,} records of {source.path}")


def _hash(ids: array.array, salt: int) -> int:
    digest = hashlib.blake2b(ids, digest_size=8, salt=str(salt).encode()).digest()
    return int.from_bytes(digest, "little")


def read_examples(
    sources: Sequence[Source], template: Template, tokenizer: Tokenizer, encoding: str, n_ctx: int
) -> Examples:
    """The examples that fit the context. If some do not, it says so."""
    ids, entries = array.array("H" if tokenizer.n_vocab <= 2**16 else "I"), bytearray()
    pairs = chain.from_iterable(_encoded(s, template, tokenizer, encoding) for s in sources)
    number, too_long = 0, array.array("q")
    for number, (prompt, answer) in enumerate(progress("examples read", pairs), 1):
        row = array.array(ids.typecode, prompt + answer)
        if len(row) - 1 > n_ctx:
            too_long.append(len(row) - 1)
            continue
        hashes = (_hash(part, len(prompt)) for part in (row, row[: len(prompt)]))
        entry = number, len(ids), len(prompt), len(row), *hashes
        entries += np.array(entry, _ENTRY).data
        ids += row
    require(number, f"{listed(sources) or 'the folder'} holds no records")
    problem = f"{len(too_long):,} of the {number:,} examples in {listed(sources)} are too long"
    problem += f" for the context of {n_ctx:,} tokens (the longest has {max(too_long or [0]):,})"
    require(entries, f"{problem}: {TO_FIT}")
    if too_long:
        alert(f"{problem}, and are left out: {TO_FIT}")
    return Examples(np.asarray(ids), np.frombuffer(entries, _ENTRY), len(too_long))
