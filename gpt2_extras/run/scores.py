"""Scoring a long text or many examples, a batch at a time. To stop, raise in `between`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

import tpu_utils

from .. import Batch, Config, Lesson, Variables
from ..system.console import progress
from ..text.corpus import Corpus
from ..text.examples import Examples

Rows = Callable[[np.ndarray], Batch]  # from row numbers to rows, as the lesson's `train` takes


@dataclass(frozen=True)
class Scored:
    """A batch, and what the model made of it."""

    row_b: np.ndarray
    Y_bt: np.ndarray
    nats_bt: np.ndarray
    is_right_b: np.ndarray  # the row has targets, and each of them is the likeliest token


@partial(jax.jit, static_argnums=(0, 1))
def _measure(lesson: Lesson, config: Config, variables: Variables, batch: Batch) -> Any:
    X_bt, Y_bt = batch
    cx = lesson.VariableContext(config, variables, shortcuts=lesson.Shortcuts(blocked=True))
    likeliest_bt = lesson.transformer(cx, X_bt).argmax(-1)  # the compiler runs the model only once
    is_right_b = (likeliest_bt == Y_bt).all(-1, where=Y_bt >= 0) & (Y_bt >= 0).any(-1)
    return Y_bt, lesson.surprises(cx, X_bt, Y_bt), is_right_b


@dataclass(frozen=True)
class Scorer:
    """A model, whose variables are on the devices of `mesh`."""

    lesson: Lesson
    config: Config
    variables: Variables
    mesh: Mesh
    between: Callable[[], None] = lambda: None

    def mean_loss(self, corpus: Corpus) -> float:
        """The lesson's `evaluate`, on one part of the corpus after another."""
        stride = self.lesson.rows_to_score(self.config, self.mesh) * self.config.n_ctx
        starts, total = range(0, len(corpus) - 1, stride), 0.0
        for start in progress("scoring", starts, len(starts)):
            self.between()
            stop = min(start + stride + 1, len(corpus))  # its last token is the next one's first
            mean = self.lesson.evaluate(self.config, self.variables, corpus, start, stop, self.mesh)
            total += (stop - start - 1) * mean
        return total / (len(corpus) - 1)

    def _batches(self, rows: Rows, count: int, width: int) -> Iterator[Scored]:
        """`rows` must give no targets from the row `count` on."""
        size = self.lesson.rows_to_score(replace(self.config, n_ctx=width), self.mesh)
        firsts = range(0, count, size)
        for first in progress("scoring", firsts, len(firsts)):
            self.between()
            row_b = first + np.arange(size)
            batch = tpu_utils.shard_rows(rows, row_b, self.mesh)
            results = _measure(self.lesson, self.config, self.variables, batch)
            yield Scored(row_b, *tpu_utils.to_host(results))

    def examples(self, examples: Examples) -> Iterator[Scored]:
        width = examples.width
        return self._batches(partial(examples.rows, width=width), len(examples), width)

    def windows(self, corpus: Corpus, stride: int) -> Iterator[Scored]:
        """Row i begins at token i * stride, and has only the targets that no earlier row has."""
        n_ctx = self.config.n_ctx

        def rows(row_b: np.ndarray) -> Batch:
            X_bt, Y_bt = self.lesson.windows(self.config, corpus, row_b * stride)
            is_old_bt = (row_b[:, None] > 0) & (np.arange(n_ctx) < n_ctx - stride)
            return X_bt, np.where(is_old_bt, -1, Y_bt)

        later_rows = len(range(n_ctx, len(corpus) - 1, stride))
        return self._batches(rows, 1 + later_rows, n_ctx)


@dataclass
class Total:
    """The sum of scored batches."""

    nats: float = 0.0
    targets: int = 0
    right: int = 0  # rows

    def add(self, scored: Scored) -> None:
        self.nats += float(scored.nats_bt.sum(dtype=np.float64, where=scored.Y_bt >= 0))
        self.targets += int((scored.Y_bt >= 0).sum())
        self.right += int(scored.is_right_b.sum())

    @property
    def loss(self) -> float:
        return self.nats / self.targets
