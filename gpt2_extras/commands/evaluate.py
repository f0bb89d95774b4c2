"""`eval`: a model's score on a text."""

import math
from dataclasses import asdict, dataclass
from typing import Annotated

import numpy as np

import tpu_utils
from tpu_utils import require

from .. import Lesson
from ..run import start, validation
from ..run.settings import Flags, fill
from ..system import hosts
from ..system.console import say
from ..text import split
from ..text.corpus import Corpus
from ..text.text_files import CHUNK
from .using import Using


@dataclass(frozen=True)
class Scoring:
    eval_tokens: Annotated[int, "score only this many tokens from the start; 0 is all"] = 0

    def __post_init__(self) -> None:
        require(self.eval_tokens != 1, "--eval-tokens must be at least 2: the first is not scored")


def _bits_per_byte(nats: float, corpus: Corpus) -> float:
    """From the mean loss of every token but the first. End-of-text has no bytes."""
    tokenizer = corpus.tokenizer
    pieces = (corpus.read(start, start + CHUNK) for start in range(1, len(corpus), CHUNK))
    n_bytes = sum(len(tokenizer.to_bytes(ids[ids != tokenizer.end])) for ids in pieces)
    return nats * (len(corpus) - 1) / math.log(2) / max(n_bytes, 1)


def main(lesson: Lesson, words: list[str], flags: Flags) -> None:
    require(len(words) >= 2, "eval takes a MODEL, then the text to score")
    using, limit = fill(Using, flags), fill(Scoring, flags).eval_tokens
    with hosts.together():
        sources = split.files_to_score(words[1:])
        config, variables, tokenizer = using.load(lesson, words[0])
        corpus = Corpus(sources, tokenizer, using.encoding).section(0, limit or None)
        split.require_tokens(corpus, 2)
        fingerprint = corpus.fingerprint()
    start.require_agreement(asdict(config) | {"the text": fingerprint})
    mesh = tpu_utils.make_mesh()
    variables = tpu_utils.replicate(variables, mesh)
    with using.watching(lesson):
        nats = validation.mean_loss(lesson, config, variables, corpus, mesh)
    per_token = f"loss {nats:.4f}  perplexity {np.exp(nats):.2f}"
    per_byte = f"bits per byte {_bits_per_byte(nats, corpus):.4f}"
    say(f"{per_token}  {per_byte}  ({len(corpus):,} tokens)")
