"""Scoring a long text or many examples, a batch at a time. To stop, raise in `between`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import tpu_utils

from .. import Batch, Config, Lesson, Variables
from ..model.answers_only import narrowed, with_positions
from ..system.console import progress
from ..text.corpus import Corpus
from ..text.examples import Examples

Rows = Callable[[np.ndarray], Batch]  # from row numbers to rows, as the lesson's `train` takes


class Scored(NamedTuple):
    """A batch, and what the model made of it."""

    row_b: np.ndarray
    Y_bt: np.ndarray
    nats_bt: np.ndarray
    is_wrong_bt: np.ndarray  # there is a target, and it is not the likeliest token


@partial(jax.jit, static_argnums=(0, 1))
def _measure(lesson: Lesson, config: Config, variables: Variables, batch: Batch) -> Any:
    X_bt, Y_bt, *positions = batch
    cx = lesson.VariableContext(config, variables)
    cx, Y_ba = narrowed(cx, Y_bt, *positions) if positions else (cx, Y_bt)
    likeliest_ba = lesson.transformer(cx, X_bt).argmax(-1)  # the compiler runs the model only once
    results = lesson.surprises(cx, X_bt, Y_ba), (likeliest_ba != Y_ba) & (Y_ba >= 0)

    def widened(A_ba: jax.Array) -> jax.Array:
        zeros_bt = jnp.zeros(Y_bt.shape, A_ba.dtype)
        return jnp.put_along_axis(zeros_bt, positions[0], A_ba, axis=1, inplace=False)

    return Y_bt, *(map(widened, results) if positions else results)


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

    def _size(self, width: int) -> int:
        return self.lesson.rows_to_score(replace(self.config, n_ctx=width), self.mesh)

    def _batches(self, batches: list) -> Iterator[Scored]:
        """Each is a function for rows, and their numbers. A row past the last has no targets."""
        for rows, row_b in progress("scoring", batches, len(batches)):
            self.between()
            batch = tpu_utils.shard_rows(rows, row_b, self.mesh)
            results = _measure(self.lesson, self.config, self.variables, batch)
            yield Scored(row_b, *tpu_utils.to_host(results))

    def examples(self, examples: Examples, room: int = 0) -> Iterator[Scored]:
        """In their order, each batch as narrow as it can be. Narrow batches have more rows.

        If a batch's answers fit in `room` positions, only those get logits.
        """

        def rows(width: int, is_narrowed: bool, index_b: np.ndarray) -> Batch:
            batch = examples.rows(index_b, width)
            return with_positions(batch, room) if is_narrowed else batch

        batches = []
        first = 0
        most = examples.width
        while first < len(examples):
            width = 0
            needed = examples[first : first + 1].padded(most)
            while needed > width:
                width = needed
                stop = first + self._size(width)
                needed = examples[first:stop].padded(most)
            gains = examples[first:stop].gains_by(room, width)
            batches.append((partial(rows, width, gains), np.arange(first, stop)))
            first = stop
        return self._batches(batches)

    def windows(self, corpus: Corpus, stride: int) -> Iterator[Scored]:
        """Row i begins at token i * stride, and has only the targets that no earlier row has."""
        n_ctx = self.config.n_ctx

        def rows(row_b: np.ndarray) -> Batch:
            X_bt, Y_bt = self.lesson.windows(self.config, corpus, row_b * stride)
            is_old_bt = (row_b[:, None] > 0) & (np.arange(n_ctx) < n_ctx - stride)
            return X_bt, np.where(is_old_bt, -1, Y_bt)

        count, size = 1 + len(range(n_ctx, len(corpus) - 1, stride)), self._size(n_ctx)
        return self._batches([(rows, np.arange(i, i + size)) for i in range(0, count, size)])


def totals(batches: Iterable[Scored]) -> dict[str, Any]:
    """The mean loss, the rows that are right, and those right but for their last target."""
    nats = targets = right = unended = 0.0
    for _, Y_bt, nats_bt, is_wrong_bt in batches:
        nats += nats_bt.sum(dtype=float, where=Y_bt >= 0)
        targets += int((Y_bt >= 0).sum())
        for is_wrong_t, Y_t in zip(is_wrong_bt, Y_bt, strict=True):
            wrong = is_wrong_t[Y_t >= 0].tolist()
            right += bool(wrong) and not any(wrong)
            unended += len(wrong) > 1 and wrong[-1] and not any(wrong[:-1])
    return {"val_loss": float(nats / targets), "right": right, "unended": unended}


def score_of(examples: Examples, batches: Iterable[Scored]) -> dict[str, Any]:
    """As the log has it."""
    counts = totals(batches) | {"commonest": examples.commonest()}
    entry = {"val_loss": counts.pop("val_loss"), "val_examples": len(examples)}
    entry |= {f"val_{name}": count / len(examples) for name, count in counts.items()}
    return entry | {"left_out": examples.left_out}
