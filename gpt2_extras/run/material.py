"""What a run learns from: a text or examples. The rest of the run treats the two alike."""

import math
import zlib
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np

from tpu_utils import require

from .. import Batch, Config, Lesson
from ..model.answers_only import with_positions
from ..system.console import say, warn
from ..system.debugger import unwatched
from ..text.corpus import Corpus, listed, read_corpus, require_tokens
from ..text.examples import Examples, Template, read_examples
from ..text.overlap import CLEAR_SHARE, leak_warning, shared_part
from ..text.sets import note_tables
from ..text.text_files import CHUNK
from .scores import Rows, Scorer, score_of
from .settings import Plan
from .writer import Entry


def each_window_once(lesson: Lesson, config: Config, tokens: Corpus, seed: int) -> Rows:
    """Whole windows, in strides that share no factor with their number, and so visit them all."""
    n = (len(tokens) - 1) // config.n_ctx
    stride = next(s for s in count(int(n * 0.618) + 1) if math.gcd(s, n) == 1)
    first = np.random.RandomState(seed).randint(n, dtype=np.int64)

    def rows(row_b: np.ndarray) -> Batch:
        window_b = (first + row_b.astype(np.int64) % n * stride) % n
        return lesson.windows(config, tokens, window_b * config.n_ctx)

    return rows


def each_example_once(examples: Examples, seed: int, batch_size: int, room: int = 0) -> Rows:
    """Every pass over the examples has its own shuffle. A batch is about as wide as its longest.

    If its answers fit in `room` positions, it says where. So a width has two shapes at most.
    """
    n, width = len(examples), examples.width

    @lru_cache(2)
    def order(passes_done: int) -> np.ndarray:
        return np.random.RandomState([seed, passes_done]).permutation(n)

    def rows(row_b: np.ndarray) -> Batch:
        first = int(row_b[0]) // batch_size * batch_size  # other hosts' rows count for the width
        index_b = np.array([order(row // n)[row % n] for row in range(first, first + batch_size)])
        chosen = examples[index_b]
        padded = chosen.padded(width)
        batch = examples.rows(index_b[row_b - first], padded)
        return with_positions(batch, room) if chosen.gains_by(room, padded) else batch

    return rows


def _say_sizes(plan: Plan, unit: str, train: int, val: int, whole: int) -> None:
    files, capped = plan.sources, " (capped by --eval-tokens)" if val < whole else ""
    if files.val:
        say(f"training on {listed(files.train)}", f"validating on {listed(files.val)}")
    else:
        tenth = "a tenth of the examples" if plan.options.template else "the last tenth"
        say(f"training on {listed(files.train)}, and validating on {tenth}")
    if files.left_out:
        say(f"leaving out {listed(files.left_out)}")
    say(unit.format(f"{train:,}") + f" to train on, {val:,} to validate on{capped}")


def _require_no_copy(plan: Plan, train: str, val: str) -> None:
    problem = f"{listed(plan.sources.val)} is a copy of the training text, so val_loss is too good"
    require(train != val, f"{problem}: validate on another")


class Text:
    """Rows are windows of one long row of tokens."""

    answer_room = 0  # see Task
    prompts = [("\n", "")]  # for the samples at the end of a run, each with any right answer

    def __init__(self, plan: Plan) -> None:
        self._plan, files, n_ctx = plan, plan.sources, plan.config.n_ctx
        note_tables(files.train + files.val)
        text, val = (read_corpus(part, plan.tokenizer, plan.options.encoding) for part in files[:2])
        self.identity = {"the text": text.fingerprint()}  # for a resume to know it by
        if files.val:
            require_tokens(text, n_ctx + 1)
            require_tokens(val, 2, "the validation text")
            self.identity["the validation text"] = val.fingerprint()
            _require_no_copy(plan, *self.identity.values())
        else:
            require_tokens(text, max(11, (n_ctx + 1) / 0.9))
            cut = len(text) * 9 // 10
            text, val = text.section(0, cut), text.section(cut, None)
        self.train, self._whole = text, len(val)
        self.val = val.section(0, max(plan.options.eval_tokens or len(val), 2))
        self.width, self.tokens_a_pass, self.val_tokens = n_ctx, len(text), len(self.val)
        self.tokens_a_row: float = n_ctx
        self.leak = leak_warning(shared_part(text, self.val), "text was")

    def say(self) -> None:
        _say_sizes(self._plan, "text: {} tokens", len(self.train), len(self.val), self._whole)
        sample = self.val.read(0, CHUNK)
        nats = math.log(256) * len(zlib.compress(self.val.tokenizer.to_bytes(sample), 9))
        guess, packed = math.log(self._plan.config.n_vocab), nats / len(sample)
        by_zlib = f", {packed:.2f} by the compressor zlib" if packed < guess else ""
        say(f"losses to beat: {guess:.2f} by guessing{by_zlib}")

    def to_train_on(self, lesson: Lesson, plan: Plan) -> Any:
        """For the lesson's `train`: tokens, or a function for its rows."""
        if plan.fitting.each_once:
            return each_window_once(lesson, plan.config, self.train, plan.recipe.seed)
        return self.train

    def validate(self, scorer: Scorer) -> Entry:
        return {"val_loss": scorer.mean_loss(self.val)}


class Task:
    """Rows are examples, of which only the answers are learnt."""

    answer_room = 0  # positions of a row that get logits; 0 is all

    def __init__(self, plan: Plan) -> None:
        self._plan, options = plan, plan.options
        how = Template(options.template), plan.tokenizer, options.encoding, plan.room
        train = read_examples(plan.sources.train, *how)
        if plan.sources.val:
            val = read_examples(plan.sources.val, *how)
            val = replace(val, left_out=val.left_out + train.left_out)
            _require_no_copy(plan, *(part.sorted_by("hash").fingerprint() for part in (train, val)))
        else:
            train, val = train.hold_out(train.units())
        val = val.sorted_by("hash")  # in no order of the file's
        self.identity = {"the text": train.fingerprint(), "the validation text": val.fingerprint()}
        self.train, self.val, self._whole = train, val.first(options.eval_tokens), len(val)
        self.width, self.val_tokens = max(train.width, val.width), self.val.n_tokens
        self.tokens_a_row = train.n_tokens / len(train) - 1  # without padding
        self.tokens_a_pass = self.width * len(train)
        self.leak = leak_warning(self.val.share_in("hash", train.entries["hash"]), "examples were")
        shared = self.val.share_in("prompt_hash", train.units())
        if shared >= CLEAR_SHARE and not self.leak:  # as in dialogues, where that is no fault
            warn(f"{shared:.0%} of the validation prompts are trained on too, with other answers")
        self.prompts, decode = [], plan.tokenizer.decode
        for prompt, answer in map(self.val.prompt_and_answer, range(min(3, len(self.val)))):
            is_empty = list(prompt) == [plan.tokenizer.start]  # then no answer is the right one
            self.prompts.append(("", "") if is_empty else (decode(prompt), decode(answer)))

    def say(self) -> None:
        _say_sizes(self._plan, "examples: {}", len(self.train), len(self.val), self._whole)
        prompt, answer = map(self._plan.tokenizer.decode, self.train.prompt_and_answer(0))
        say(f"the first is to answer {prompt[-200:]!r} with {answer[:200]!r}, and then to end")
        if self.answer_room:
            say("logits are computed only around the answers, which changes no loss")

    def to_train_on(self, lesson: Lesson, plan: Plan) -> Any:
        recipe = plan.recipe
        return each_example_once(self.train, recipe.seed, recipe.batch_size, self.answer_room)

    def validate(self, scorer: Scorer) -> Entry:
        batches = scorer.examples(self.val.sorted_by("length"), self.answer_room)
        with unwatched() if self._plan.is_debugged else nullcontext():  # no numbers would show
            return score_of(self.val, batches)


Material = Text | Task


def first_rows(lesson: Lesson, plan: Plan, material: Material, n: int) -> Batch:
    source, row_b = material.to_train_on(lesson, plan), np.arange(min(n, plan.recipe.batch_size))
    return source(row_b) if callable(source) else lesson.windows(plan.config, source, row_b)
