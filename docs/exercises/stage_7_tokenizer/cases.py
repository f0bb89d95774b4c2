"""The exercises of stage 7, and the inputs on which each is tried."""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

from checker import course, probes

from . import answers

STAGES = {
    7: (
        "the tokenizer",
        {"merge": "result", "learn_merges": "result", "encode": "result", "decode": "result"},
    )
}
_TEXT = (
    "She sells sea shells; the shells she sells\n\n  are surely 1000 seashells... Señor's 海, 海 🐚"
)
_LENGTHS = sorted([*range(2, 17)] * 20)
_BYTES = "ASCII is right, so look at how text becomes ids: a token is a byte, and not a character."
_ALL_MERGES = "Work this one by hand. No pair that has a merge may be left in a word."
_AFTER_A_MERGE = (
    "Look at the counts after a merge. They must be those of the words as they are now, with the "
    "new id beside itself too. Each count chooses only one merge, and ties go by the ids."
)


def _new_list(merge: probes.Function, ids: list[int], *more: Any) -> None:
    probes.insist(
        merge(ids, *more) is not ids,
        "If the pair is absent, it returns the very list that it was given. Return a new one.",
    )


def _after_others(encode: probes.Function, text: str, merges: list[answers.Pair]) -> Any:
    changing = [(0, 0)]
    encode(text, changing)
    changing[:] = merges
    return encode(text, changing)


Case = partial(course.Case, probe=probes.in_time)


class Cases:
    """Each case adds one thing to those before it, so the first that fails shows the cause.

    Random ones follow, from the shortest. With few letters, pairs often tie, overlap and repeat.
    """

    def __init__(self, tiny: bool) -> None:
        self.merges = answers.learn_merges(_TEXT, 40)
        self.random = random.Random(0)

    def _text(self, length: int) -> str:
        letters = self.random.choice(["ab", "aab", "abc", "aab ", "aabc. ", "aé海 \n"])
        return "".join(self.random.choices(letters, k=length))

    def _texts_and_merges(self) -> Iterator[tuple[str, list[answers.Pair]]]:
        for length in _LENGTHS:
            text = self._text(3 * length)
            yield text[:length], answers.learn_merges(text[length:], self.random.randint(1, 8))

    def merge(self) -> Iterator[course.Case]:
        for when, ids, pair, look in [
            (
                "",
                [5, 1, 2, 6, 7],
                (1, 2),
                "Look at how far it moves on after a pair, and at its end.",
            ),
            (
                "for several pairs",
                [1, 2, 5, 1, 2, 1, 2, 6],
                (1, 2),
                "One pair is right, so look at how it goes on after one.",
            ),
            ("for a pair at the end", [5, 6, 1, 2], (1, 2), "Look at where its loop ends."),
            (
                "where only one id of the pair is there",
                [1, 1, 2, 2, 1, 5, 2, 1],
                (1, 2),
                "Whole pairs are right, so look at what it does when only one id fits.",
            ),
            (
                "for pairs that overlap",
                [7, 7, 7, 7, 5, 7, 7, 7],
                (7, 7),
                "Go from the left, and use no id twice.",
            ),
            ("for ids with like digits", [11, 2, 1, 22, 300], (1, 2), "Compare whole ids."),
            (
                "for an id of 0",
                [5, 0, 5, 0, 3, 0],
                (0, 3),
                "0 is an id like any other, but an `if` takes it for false.",
            ),
            ("for one id", [1], (1, 2), "Look at the ends of the list."),
            ("for no ids", [], (1, 2), "Look at the ends of the list."),
        ]:
            yield Case(when, [ids, pair, 256], look=look)
        look = "Look at which id it puts in."
        yield Case("for another new id", [[256, 1, 256], (256, 1), 300], look=look)
        look = "Small ids are right. Compare ids with ==, and do not treat them as bytes."
        yield Case("for large ids", [[1, int("700"), 1], (700, 1), 800], look=look)
        look = "Use no id twice, not even the new one."
        yield Case("for a new id that is in the pair", [[1, 2, 2], (1, 2), 1], look=look)
        for ids in [5, 6], [5], []:
            yield course.Case("", [ids, (1, 2), 256], _new_list)
        for length in _LENGTHS:
            left, right, *ids = self.random.choices([0, 1, 256], k=length)
            yield Case("for other ids", [ids, (left, right), 257])

    def learn_merges(self) -> Iterator[course.Case]:
        for when, text, count, look in [
            (
                "",
                "azyzy",
                1,
                "zy occurs twice in this word, and every place counts. Look at the counts, "
                "and at the choice.",
            ),
            (
                "for a second merge",
                "abcxabcyabz",
                2,
                "The first is right, so look at how it is applied, with its new id, and at "
                "the new count.",
            ),
            (
                "for a pair that occurs once",
                "ab",
                1,
                "Even such a pair is merged, if it is the commonest.",
            ),
            ("for a tie", "cdabef", 1, "Of pairs that are as common, the smallest wins."),
            ("for a tie", "adxacybaz", 1, "Of pairs that are as common, the smallest wins."),
            (
                "for a word that comes again",
                "abab xy xy xy",
                1,
                "Every occurrence of a word counts.",
            ),
            (
                "for several words",
                "a.a.a.xy",
                1,
                "No pair crosses from one of `words` into the next.",
            ),
            (
                "for pairs that overlap",
                "zzzzabab",
                1,
                "Every place counts: zzzz has zz three times.",
            ),
            (
                "where the pairs run out",
                "abc",
                5,
                "It should stop when no pair is left, and only then.",
            ),
            ("for a count of 0", "abc", 0, "Look at when its loop ends."),
            ("for no text", "", 2, "It should stop when no pair is left."),
            ("for several lines", "a\n\n\n\nbc", 1, "Count all of `words(text)`, white space too."),
            ("beyond ASCII", "é海é", 2, _BYTES),
            ("for a word of one character", "é", 1, _BYTES),
            ("for a tie with a new id", "abzzab", 2, "Ties go by the ids, and not by their bytes."),
            ("where new ids meet", "abab", 3, _AFTER_A_MERGE),
            ("where a new pair is the commonest", "aaaaaaaa.xy", 2, _AFTER_A_MERGE),
        ]:
            yield Case(when, [text, count], look=look)
        for length in _LENGTHS:
            args = [self._text(length), self.random.randint(1, 6)]
            yield Case("for another text", args, look=_AFTER_A_MERGE)
        yield Case("for a longer text", [_TEXT, 40], look=_AFTER_A_MERGE)

    def encode(self) -> Iterator[course.Case]:
        """Each list of merges is one that learning can give."""
        a, b, c, d = b"abcd"
        for when, text, merges, look in [
            ("with no merges", "a bc", [], "The ids should be the bytes, in one flat list."),
            (
                "for one merge",
                "cabab",
                [(a, b)],
                "The first merge has the rank 0, which an `if` takes for false, and the id 256.",
            ),
            (
                "for a merge of merges",
                "abcd",
                [(a, b), (256, c), (257, d)],
                "One merge is right. Go on until no pair in the word has one.",
            ),
            (
                "where merges compete",
                "abcbc",
                [(a, b), (b, c)],
                "The lowest rank goes first, however common a pair is.",
            ),
            (
                "where merges compete",
                "abc",
                [(b, c), (a, b)],
                "The lowest rank goes first, wherever it stands.",
            ),
            (
                "where merges compete",
                "abcd",
                [(c, d), (a, b), (257, c)],
                "Follow the ranks, even if a longer token would fit.",
            ),
            (
                "for several words",
                "a  b",
                [(32, 32)],
                "No merge crosses from one of `words` into the next.",
            ),
            ("for spaces at the ends", " a\n", [], "Every character counts, spaces too."),
            (
                "where merges compete",
                "cba",
                [(c, b), (b, a)],
                "Compare the pairs' ranks, and not the pairs.",
            ),
            ("for no text", "", [(a, b)], "It should give no ids."),
            ("beyond ASCII", "é海", [(195, 169)], _BYTES),
        ]:
            yield Case(when, [text, merges], look=look)
            if when == "for one merge":
                look = "It should keep nothing from an earlier call, even for the same list."
                yield course.Case("after other merges", [text, [(c, a)]], _after_others, look=look)
        for text, merges in self._texts_and_merges():
            yield Case("for another text", [text, merges], look=_ALL_MERGES)
        look = "Short texts are right, so look at what one word leaves behind for the next."
        yield Case("for a longer text", [_TEXT[::-1] + _TEXT, self.merges], look=look)
        many = [divmod(rank, 256) for rank in range(256 * 256)][::-1]
        look = "Few merges are right, so look for a number that is taken to be above all ranks."
        yield course.Case("with 65,536 merges", ["\1\2 abc", many], look=look)

    def decode(self) -> Iterator[course.Case]:
        a, b, c = b"abc"
        for when, ids, merges, look in [
            ("with no merges", [a, 32, b, 10], [], "Each id below 256 is a byte."),
            (
                "for one merge",
                [c, 256, 257],
                [(a, b), (c, a)],
                "256 + i stands for both ids of merges[i], in their order.",
            ),
            (
                "for a merge of merges",
                [258, 257],
                [(a, b), (256, c), (257, 256)],
                "Either half of a pair may itself be a merge.",
            ),
            (
                "beyond ASCII",
                [256],
                [(195, 169)],
                "The bytes are UTF-8, and not one character each.",
            ),
            (
                "for a character in two tokens",
                [256, 183],
                [(230, 181)],
                "Join all the bytes first, and decode them once.",
            ),
            (
                "for bytes that are not UTF-8",
                [a, 255, 0, 256, b],
                [(230, 181)],
                'Decode with errors="replace". 255 is still a byte.',
            ),
            ("for half a character at the end", [a, 256], [(230, 181)], "That too becomes U+FFFD."),
            ("for no ids", [], [(a, b)], "It should give an empty text."),
        ]:
            yield Case(when, [ids, merges], look=look)
        for text, merges in self._texts_and_merges():
            known = [0, *text.encode(), *range(255, 256 + len(merges))]
            yield Case("for other ids", [self.random.choices(known, k=len(text) // 2), merges])
        yield Case("for a longer text", [answers.encode(_TEXT, self.merges), self.merges])
