"""Scoring a long text with the lesson's `evaluate`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from jax.sharding import Mesh

from .. import Lesson
from ..system.console import progress
from ..text.corpus import Corpus

if TYPE_CHECKING:
    from jax_transformer import Config, Variables


def mean_loss(
    lesson: Lesson,
    config: Config,
    variables: Variables,
    corpus: Corpus,
    mesh: Mesh,
    between: Callable[[], None] = lambda: None,
) -> float:
    """The loss of the whole corpus, a batch at a time. To stop it, raise in `between`."""
    stride = lesson.rows_to_score(config, mesh) * config.n_ctx
    starts, total = range(0, len(corpus) - 1, stride), 0.0
    for start in progress("scoring", starts, len(starts)):
        between()
        stop = min(start + stride + 1, len(corpus))  # its last token is the next one's first
        total += (stop - start - 1) * lesson.evaluate(config, variables, corpus, start, stop, mesh)
    return total / (len(corpus) - 1)
