"""Stage 7: the tokenizer. Replace each `raise NotImplementedError`, and check as you go:

    python docs/exercises/check.py my_tokenizer.py

A model reads numbers, and a tokenizer turns text into them. This stage is plain Python. None of
its functions may change a list that it is given.

The simplest token is a byte. `list("né".encode())` is [110, 195, 169]: in UTF-8, a character takes
one to four bytes. So 256 tokens can spell any text, but texts are long, and each token costs the
model a step. Byte-pair encoding shortens them. It finds the pair of neighbours that is commonest
in some text, gives that pair a new id, and goes on in the same way:

    the text       l  o  w     l  o  w  e  r     s  l  o  w
    merge 0        256   w     256   w  e  r     s  256   w       256 stands for (l, o)
    merge 1        257         257      e  r     s  257           257 stands for (256, w)

The list of merges is the whole tokenizer. The ids 0 to 255 are the bytes, and merges[i] is the pair
of ids that becomes 256 + i. That i is the merge's rank. GPT-2 has 50,000 merges, and one more token
for the end of a text.

GPT-2 first cuts a text into words, and no merge crosses from one into the next. Otherwise "dog.",
"dog!" and "dog?" would each use up a token. `words` below does that for you. It differs from
OpenAI's only in rare characters, such as ½.

A merge knows nothing of characters, so a token may end in the middle of one.

Read next:
    https://arxiv.org/abs/1508.07909, which brought byte-pair encoding to language models
    https://github.com/openai/gpt-2/blob/master/src/encoder.py
"""

import re
from collections import Counter

Pair = tuple[int, int]


def words(text: str) -> list[str]:
    """Runs of letters, digits or signs, each with the space before it. They make up the text."""
    runs = r" ?[^\W\d_]+| ?\d+| ?(?:[^\s\w]|_)+"
    return re.findall(rf"'(?:s|t|re|ve|m|ll|d)|{runs}|\s+(?!\S)|\s+", text)


def merge(ids: list[int], pair: Pair, new_id: int) -> list[int]:
    """A new list, with `new_id` in the place of each two neighbours that equal `pair`.

    Go from the left, and use no id twice: for the pair (7, 7), [7, 7, 7] becomes [new_id, 7].
    """
    raise NotImplementedError


def learn_merges(text: str, count: int) -> list[Pair]:
    """Learn `count` merges from the text, or fewer if no word has two ids left.

    Begin with the bytes of each of `words(text)`. Count how often each pair of neighbours occurs
    within a word, over the whole text. Every place counts, so [7, 7, 7] has (7, 7) twice. The next
    merge is the commonest pair. Of several that are as common, it is the smallest, as Python
    compares tuples. Apply it to every word, and count again.
    """
    raise NotImplementedError


def encode(text: str, merges: list[Pair]) -> list[int]:
    """The ids of the text: those of each of its words, one after another.

    Begin with a word's bytes, and merge as in learning. Of all the pairs in the word that have a
    merge, that with the lowest rank comes first, wherever it stands. Go on until none is left.
    The merges are such as `learn_merges` gives, for some other text.
    """
    raise NotImplementedError


def decode(ids: list[int], merges: list[Pair]) -> str:
    """The text of these ids. A character may be split between tokens, and must come out whole.

    A model can draw ids whose bytes are not UTF-8. `some_bytes.decode(errors="replace")` then
    puts the sign U+FFFD in their place, and so should you.
    """
    raise NotImplementedError
