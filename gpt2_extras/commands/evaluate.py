"""`eval`: a model's score on a text, or on examples."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Annotated

import numpy as np

import tpu_utils
from tpu_utils import require

from .. import Lesson
from ..model.answers_only import answer_room
from ..run import report, start
from ..run.scores import Scored, Scorer, score_of, totals
from ..run.settings import Flags, TemplateFlag, fill
from ..system import hosts
from ..system.console import alert, say, say_raw, warn
from ..text import sets
from ..text.corpus import Corpus, Source, find_sources, listed, read_corpus, require_tokens
from ..text.examples import Examples, Template, fields_of, read_examples
from ..text.records import TABLES
from ..text.tables import is_numbered
from ..text.text_files import CHUNK, suffix_of
from ..text.tokenizer import Tokenizer
from .using import Using, template_of


@dataclass(frozen=True)
class Scoring:
    template: TemplateFlag = ""
    stride: Annotated[int, "begin a window every this many tokens; 0 is the context"] = 0
    per_token: Annotated[bool, "print a tab-separated row for each target"] = False
    eval_tokens: Annotated[int, "score only this many tokens from the start; 0 is all"] = 0

    def __post_init__(self) -> None:
        require(self.eval_tokens != 1, "--eval-tokens must be at least 2: the first is not scored")
        require(not (self.template and self.stride), "an example is one window: drop --stride")


def _cell(token: bytes) -> str:
    """The token as a cell of a table. What a program might act on is spelled as bytes: \\x3d."""
    text = token.decode(errors="surrogateescape")
    formula = re.match(r"\s*[=+\-@＝＋－＠]", text)

    def spelled(i: int, c: str) -> str:
        if c.isprintable() and c not in '"\\' and not (formula and i == formula.end() - 1):
            return c
        as_bytes = "".join(f"\\x{byte:02x}" for byte in c.encode(errors="surrogateescape"))
        return {"\n": r"\n", "\t": r"\t", "\\": r"\\"}.get(c, as_bytes)

    return "".join(spelled(i, c) for i, c in enumerate(text))


def _rows_shown(batches: Iterable[Scored], tokenizer: Tokenizer, place: Callable) -> Iterator:
    """Pass the batches on, with a line for each target. `place` names a row's position."""
    for scored in batches:
        for b, t in np.argwhere(scored.Y_bt >= 0):
            token, nats = scored.Y_bt[b, t], scored.nats_bt[b, t]
            cell = _cell(tokenizer.to_bytes([token]))
            say_raw(f"{place(scored.row_b[b], t + 1)}\t{token}\t{cell}\t{nats:.6f}")
        yield scored


def _loss(nats: float) -> str:
    return f"loss {nats:.4f}  perplexity {np.exp(nats):.2f}"


def _score_text(scorer: Scorer, corpus: Corpus, how: Scoring) -> str:
    stride, tokenizer = how.stride or scorer.config.n_ctx, corpus.tokenizer
    batches = scorer.windows(corpus, stride)
    if how.per_token:
        say_raw("position\tid\ttoken\tnats")
        batches = _rows_shown(batches, tokenizer, lambda row, t: row * stride + t)
    nats = totals(batches)["val_loss"] if how.stride or how.per_token else scorer.mean_loss(corpus)
    # The first token is not scored, and end-of-text has no bytes.
    pieces = (corpus.read(start, start + CHUNK) for start in range(1, len(corpus), CHUNK))
    n_bytes = sum(len(tokenizer.to_bytes(ids[ids != tokenizer.end])) for ids in pieces)
    bits = nats * (len(corpus) - 1) / math.log(2) / max(n_bytes, 1)
    return f"{_loss(nats)}  bits per byte {bits:.4f}  ({len(corpus):,} tokens)"


def _score_examples(
    scorer: Scorer, examples: Examples, tokenizer: Tokenizer, how: Scoring, room: int
) -> str:
    if how.per_token:
        say_raw("example\tposition\tid\ttoken\tnats")
        numbers, batches = examples.entries["number"], scorer.examples(examples, room)
        batches = _rows_shown(batches, tokenizer, lambda row, t: f"{numbers[row]}\t{t}")
    else:
        batches = scorer.examples(examples.sorted_by("length"), room)
    entry = score_of(examples, batches)
    right = report.answers(entry).replace(";", f"; {examples.targets.sum():,} targets;", 1)
    return f"{_loss(entry['val_loss'])}  {right}"


def _read(
    sources: list[Source], tokenizer: Tokenizer, encoding: str, n_ctx: int, how: Scoring
) -> Corpus | Examples:
    require(how.stride <= n_ctx, f"--stride must be at most the context, {n_ctx}, to miss no token")
    if how.template:
        found = read_examples(sources, Template(how.template), tokenizer, encoding, n_ctx)
        if len(first := found.first(how.eval_tokens)) < len(found):
            alert(
                f"--eval-tokens scores only the first {len(first):,} of {len(found):,} examples, "
                "and if the file is sorted, those do not stand for the rest"
            )
        return first
    sets.note_tables(sources)
    corpus = read_corpus(sources, tokenizer, encoding).section(0, how.eval_tokens or None)
    require_tokens(corpus, 2)
    return corpus


def _own_template(model: str, texts: list[str]) -> str:
    """The run's, if it has one and the files have records for it."""
    template = template_of(model)
    fields = set(fields_of(template)) - {"line"}
    has_table = any(suffix_of(source.path) in TABLES for source in find_sources(texts))
    if template and (has_table or is_numbered(list(fields))):
        warn(f'using the run\'s template "{template}"; for plain text, give --template ""')
        return template
    return ""


def main(lesson: Lesson, words: list[str], flags: Flags) -> None:
    require(len(words) >= 2, "eval takes a MODEL, then the text to score")
    using, how = fill(Using, flags), fill(Scoring, flags)
    with hosts.together():
        if "template" not in flags and not how.stride:
            how = replace(how, template=_own_template(words[0], words[1:]))
        _, sources, left_out, *_ = sets.to_score(words[1:], fields_of(how.template), using.encoding)
        if left_out:
            warn(f"scoring {listed(sources)}, and leaving out {listed(left_out)}")
        config, variables, tokenizer = using.load(lesson, words[0])
        data = _read(sources, tokenizer, using.encoding, config.n_ctx, how)
        fingerprint = data.fingerprint()
    start.require_agreement(asdict(config) | {"the text": fingerprint} | asdict(how))
    mesh = tpu_utils.make_mesh()
    scorer = Scorer(lesson, config, tpu_utils.replicate(variables, mesh), mesh)
    del variables  # the host's copy
    if isinstance(data, Corpus):
        with using.watching(lesson):
            summary = _score_text(scorer, data, how)
    else:
        room = 0 if using.debug else answer_room(lesson, config, scorer.variables, data)
        with using.watching(lesson):
            summary = _score_examples(scorer, data, tokenizer, how, room)
    (warn if how.per_token else say)(summary)  # a table on stdout holds nothing else
