"""Scoring a long text with the lesson's `evaluate`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jax.sharding import Mesh

from .. import Lesson
from ..system.console import progress
from ..text.corpus import Corpus

if TYPE_CHECKING:
    from jax_transformer import Config, Variables


def mean_loss(
    lesson: Lesson, config: Config, variables: Variables, corpus: Corpus, mesh: Mesh
) -> float:
    """The loss of the whole corpus, a few batches at a time so that progress can be shown."""
    stride = 8 * lesson.rows_to_score(config, mesh) * config.n_ctx
    starts, total = range(0, len(corpus) - 1, stride), 0.0
    for start in progress("scoring", starts, len(starts)):
        stop = min(start + stride + 1, len(corpus))  # its last token is the next one's first
        total += (stop - start - 1) * lesson.evaluate(config, variables, corpus, start, stop, mesh)
    return total / (len(corpus) - 1)
