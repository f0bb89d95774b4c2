"""Functions from row numbers to rows, for the lesson's `train`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

from .. import Lesson
from ..text.corpus import Corpus
from ..text.examples import Examples

if TYPE_CHECKING:
    from jax_transformer import Batch, Config

    Rows = Callable[[np.ndarray], Batch]


def each_window_once(lesson: Lesson, config: Config, tokens: Corpus, seed: int) -> Rows:
    """Whole windows, in strides that share no factor with their number, and so visit them all."""
    n = (len(tokens) - 1) // config.n_ctx
    stride = next(s for s in count(int(n * 0.618) + 1) if math.gcd(s, n) == 1)
    first = np.random.RandomState(seed).randint(n, dtype=np.int64)

    def rows(row_b: np.ndarray) -> Batch:
        window_b = (first + row_b.astype(np.int64) % n * stride) % n
        return lesson.windows(config, tokens, window_b * config.n_ctx)

    return rows


def each_example_once(examples: Examples, seed: int) -> Rows:
    """Every pass over the examples has its own shuffle."""
    n, width = len(examples), examples.width

    @lru_cache(2)
    def order(passes_done: int) -> np.ndarray:
        return np.random.RandomState([seed, passes_done]).permutation(n)

    def rows(row_b: np.ndarray) -> Batch:
        return examples.rows(np.array([order(row // n)[row % n] for row in row_b.tolist()]), width)

    return rows
