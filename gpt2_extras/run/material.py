"""What a run learns from: a text or examples. The rest of the run treats the two alike."""

import math
import zlib
from contextlib import nullcontext
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np

from .. import Batch, Config, Lesson
from ..model import format_1
from ..model.answers_only import with_positions
from ..system.console import say
from ..system.debugger import unwatched
from ..text.corpus import Corpus, Source
from ..text.examples import Examples, Template, read_examples
from ..text.split import Sources, leak_warning, listed, read_split, shared_part
from ..text.text_files import CHUNK
from .scores import Rows, Scorer, Total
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


def _say_files(sources: Sources, held_out: str) -> None:
    if sources.val:
        say(f"training on {listed(sources.train)}\nvalidating on {listed(sources.val)}")
    else:
        say(f"training on {listed(sources.train)}, and validating on {held_out}")
    if sources.left_out:
        say(f"leaving out {listed(sources.left_out)}")
    if warning := format_1.leak_warning(sources):
        say(warning)


def _capped(scored: int, whole: int) -> str:
    return " (capped by --eval-tokens)" if scored < whole else ""


class Text:
    """Rows are windows of one long row of tokens."""

    answer_room = 0  # see Task

    def __init__(self, plan: Plan) -> None:
        options, n_ctx = plan.options, plan.config.n_ctx
        split = read_split(plan.sources, plan.tokenizer, options.encoding, n_ctx)
        self.train, val, self.identity = split
        self.val, self._whole = val.section(0, max(options.eval_tokens or len(val), 2)), len(val)
        self.width, self.tokens_a_pass, self.val_tokens = n_ctx, len(self.train), len(self.val)
        self.tokens_a_row: float = n_ctx

    def say(self, plan: Plan) -> None:
        _say_files(plan.sources, "the last tenth")
        sizes = f"{len(self.train):,} tokens to train on, {len(self.val):,} to validate on"
        say(f"text: {sizes}{_capped(len(self.val), self._whole)}")
        sample = self.val.read(0, CHUNK)
        nats = math.log(256) * len(zlib.compress(plan.tokenizer.to_bytes(sample), 9))
        guess, packed = math.log(plan.config.n_vocab), nats / len(sample)
        say(f"losses to beat: {guess:.2f} by guessing, {packed:.2f} by the compressor zlib")

    def leak(self, plan: Plan) -> str:
        return leak_warning(shared_part(self.train, self.val))

    def to_train_on(self, lesson: Lesson, plan: Plan) -> Any:
        """For the lesson's `train`: tokens, or a function for its rows."""
        if plan.fitting.each_once:
            return each_window_once(lesson, plan.config, self.train, plan.recipe.seed)
        return self.train

    def validate(self, scorer: Scorer, plan: Plan) -> Entry:
        return {"val_loss": scorer.mean_loss(self.val)}

    def prompts(self, plan: Plan) -> list[tuple[str, str]]:
        """For the samples at the end of a run, each with its right answer if it has one."""
        return [("\n", "")]


class Task:
    """Rows are examples, of which only the answers are learnt."""

    def __init__(self, plan: Plan) -> None:
        self.train = self._read(plan, plan.sources.train)
        if plan.sources.val:
            val = self._read(plan, plan.sources.val)
        else:
            self.train, val = self.train.hold_out()
        val, self._whole = val.sorted_by("hash"), len(val)  # in no order of the file's
        self.identity = {"the text": self.train.fingerprint()}
        self.identity["the validation text"] = val.fingerprint()
        self.val = val.first(plan.options.eval_tokens)
        self.width, self.val_tokens = max(self.train.width, val.width), self.val.n_tokens
        self.tokens_a_row = self.train.n_tokens / len(self.train) - 1  # without padding
        self._left_out = self.train.left_out + (val.left_out if plan.sources.val else 0)
        self.tokens_a_pass = self.width * len(self.train)
        self.answer_room = self.train.usual_room()  # positions of a row that get logits; 0 is all
        if not self.train[self.train.targets <= self.answer_room].gains_by(
            self.answer_room, self.train.width
        ):
            self.answer_room = 0

    @staticmethod
    def _read(plan: Plan, sources: list[Source]) -> Examples:
        template, encoding = Template(plan.options.template), plan.options.encoding
        return read_examples(sources, template, plan.tokenizer, encoding, plan.room)

    def say(self, plan: Plan) -> None:
        _say_files(plan.sources, "a tenth of the examples")
        sizes = f"{len(self.train):,} to train on, {len(self.val):,} to validate on"
        say(f"examples: {sizes}{_capped(len(self.val), self._whole)}")
        prompt, answer = (plan.tokenizer.decode(ids) for ids in self.train.prompt_and_answer(0))
        say(f"the first is to answer {prompt[-200:]!r} with {answer[:200]!r}, and then to end")
        if self.answer_room:
            say("logits are computed only around the answers, which changes no loss")

    def leak(self, plan: Plan) -> str:
        template, tokenizer = Template(plan.options.template), plan.tokenizer
        empty = tokenizer.encode(template.fill([""] * len(template.names))[0]) or [tokenizer.start]
        seen, remedy = self.val.prompts_in(self.train, empty), "give --val a file of other prompts"
        whole = leak_warning(self.val.share_in(self.train), "set was")
        return whole or leak_warning(seen, "prompts were", remedy)

    def to_train_on(self, lesson: Lesson, plan: Plan) -> Any:
        return each_example_once(
            self.train, plan.recipe.seed, plan.recipe.batch_size, self.answer_room
        )

    def validate(self, scorer: Scorer, plan: Plan) -> Entry:
        total = Total()
        with unwatched() if plan.is_debugged else nullcontext():  # it is compiled: no numbers show
            for scored in scorer.examples(self.val.sorted_by("length"), self.answer_room):
                total.add(scored)
        return total.entry(self.val) | {"left_out": self._left_out}

    def prompts(self, plan: Plan) -> list[tuple[str, str]]:
        tokenizer = plan.tokenizer
        pairs = map(self.val.prompt_and_answer, range(min(3, len(self.val))))
        return [
            ("", "") if list(prompt) == [tokenizer.start]
            else (tokenizer.decode(prompt), tokenizer.decode(answer))
            for prompt, answer in pairs
        ]  # fmt: skip


Material = Text | Task


def batch_after(step: int, lesson: Lesson, plan: Plan, source: Any) -> Batch:
    """The batch that `train` will take from `source`, which is what `to_train_on` gave."""
    config, recipe = plan.config, plan.recipe
    if callable(source):
        return source(step * recipe.batch_size + np.arange(recipe.batch_size))
    return lesson.windows(config, source, lesson.batch_starts(step, len(source), config, recipe))
