"""`sample`: from a prompt to text on the screen."""

import io
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, takewhile, tee
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

from tpu_utils import require

from .. import Config, Lesson, Variables
from ..model.hub import WEIGHTS
from ..model.model_folder import move_to_device
from ..run.settings import Flags, fill
from ..system import hosts
from ..system.console import alert, say, say_raw, say_sampled, warn
from ..text.examples import Template
from ..text.records import TABLES, read_records
from ..text.text_files import decode, read_text, suffix_of
from ..text.tokenizer import Tokenizer
from .using import Using, template_of

Model = tuple[Config, Variables, Tokenizer]
_MOST_ROWS, _BATCH_BYTES = 32, 2**30  # in one batch of samples
_FOR_LINES = "{line}{answer}"  # the template, if there is no other
_CONTROLS = re.compile(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Sampling:
    """What to continue, and how."""

    prompt: Annotated[str, "text to continue"] = ""
    prompt_file: Annotated[str, "file with the text to continue; - is stdin"] = ""
    prompts: Annotated[str, "file with a prompt in each record; prints JSON lines"] = ""
    template: Annotated[str, "makes a prompt of a record; default: the run's own"] = ""
    samples: Annotated[int, "how many continuations"] = 1
    tokens: Annotated[int, "how many tokens to add, at most"] = 200
    temperature: Annotated[float, "0 takes the likeliest token; 1 draws as predicted"] = 0.8
    top_k: Annotated[int, "choose among this many likeliest tokens; 0 is all"] = 0
    top_p: Annotated[float, "choose among the likeliest tokens that add up to this"] = 1.0
    seed: Annotated[int, "of the random choices"] = 0

    def __post_init__(self) -> None:
        require(not (self.prompt and self.prompt_file), "give --prompt or --prompt-file, not both")
        is_single = self.prompt or self.prompt_file
        require(not (is_single and self.prompts), "give one prompt or --prompts, not both")
        require(self.prompts or not self.template, "--template needs --prompts FILE")
        require(self.samples > 0, "--samples must be above 0")
        require(self.top_p <= 1, "--top-p must be from 0 to 1")

    def read_prompt(self, encoding: str) -> str:
        if self.prompt_file == "-":
            return "".join(decode(io.BytesIO(sys.stdin.buffer.read()), "stdin", encoding))
        if self.prompt_file:
            return "".join(read_text(Path(self.prompt_file), encoding))
        return self.prompt


def _batch_size(config: Config, length: int, samples: int) -> int:
    """How many samples of `length` tokens to make at once. Equal batches are compiled only once."""
    slots = min(length, config.n_ctx)
    numbers = 2 * config.n_layer * config.n_embd * slots + 8 * config.n_vocab  # cache and logits
    if length > config.n_ctx:  # half of the context is then fed at once, with all its scores
        numbers += 2 * config.n_head * slots**2
    most = max(1, min(_MOST_ROWS, _BATCH_BYTES // (4 * numbers)))
    return math.ceil(samples / math.ceil(samples / most))


def _samples(lesson: Lesson, model: Model, prompt: list[int], how: Sampling) -> Iterator[Iterable]:
    """The tokens of each sample. The first of a batch comes as it is made, and the others wait."""
    config, variables, tokenizer = model
    size = _batch_size(config, len(prompt) + how.tokens, how.samples)
    choices = {key: vars(how)[key] for key in ("tokens", "temperature", "top_k", "top_p")}
    choices |= {"end": tokenizer.end, "banned": tokenizer.unused(config.n_vocab), "samples": size}
    for first in range(0, how.samples, size):
        ids = prompt or [tokenizer.start]
        batch = lesson.generate(config, variables, ids, seed=how.seed + first, **choices)
        for row, steps in enumerate(tee(batch, size)[: how.samples - first]):
            yield takewhile(lambda token: token is not None, map(itemgetter(row), steps))


def say_samples(lesson: Lesson, model: Model, prompt: str, how: Sampling) -> None:
    """Sample i has the seed `how.seed + i`, so each can be made again by itself."""
    config, _, tokenizer = model
    ids = tokenizer.encode(prompt)
    if len(ids) > config.n_ctx:
        alert(f"the prompt has {len(ids):,} tokens, and the model sees its last {config.n_ctx:,}")
    for i, more in enumerate(_samples(lesson, model, ids, how)):
        if i:
            say("", "-" * 40)
        say_sampled(chain([tokenizer.decode(ids)], tokenizer.stream(more)))


def _as_json(record: dict[str, Any]) -> str:
    """Letters stay letters. What a terminal would obey, or a reader cut a line at, is escaped."""
    text = json.dumps(record, ensure_ascii=False)
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _say_answers(lesson: Lesson, model: Model, how: Sampling, encoding: str) -> None:
    """A line for each sample of each record. Line i has the seed `how.seed + i`."""
    config, _, tokenizer = model
    template = Template(how.template)
    *names, last = template.names
    require(names, "the template has no field before its answer: give another with --template")
    end = tokenizer.decode([tokenizer.end])
    i = -1
    for i, (line, values) in enumerate(read_records(Path(how.prompts), encoding, names, last)):
        prompt = template.fill([*values, ""])[0]
        if how.template == _FOR_LINES:
            prompt = prompt.rstrip(" ")  # a spare space would derail the model
        ids = tokenizer.encode(prompt)
        seeded = replace(how, seed=how.seed + i * how.samples)
        answers: Iterable[str | None] = [None] * how.samples
        if len(ids) > config.n_ctx:
            problem = f"{len(ids):,} tokens do not fit the context of {config.n_ctx:,}"
            alert(f"{how.prompts} line {line} is too long to answer: {problem}")
        else:
            texts = map(tokenizer.decode, _samples(lesson, model, ids, seeded))
            answers = (template.last_field(text, end) for text in texts)
        for answer in answers:
            say_raw(_as_json({"prompt": prompt, "answer": answer}))
    require(i >= 0, f"{how.prompts} holds no records")


def _newest_run() -> Path:
    runs = sorted(Path("runs").glob(f"*/{WEIGHTS}"), key=os.path.getmtime)
    require(runs, "there is no run in runs/: train one, or name a model such as gpt2")
    warn(f"sampling from {runs[-1].parent}, the newest run")
    return runs[-1].parent


def main(lesson: Lesson, words: list[str], flags: Flags) -> None:
    require(len(words) <= 1, "sample takes one MODEL: put the text to continue after --prompt")
    using, how = fill(Using, flags), fill(Sampling, flags)
    with hosts.together():
        name = words[0] if words else _newest_run()
        prompt = how.read_prompt(using.encoding)
        is_file = os.path.exists(how.prompts) and not os.path.isdir(how.prompts)
        problem = f"--prompts takes a file, and there is no file {how.prompts}"
        require(is_file or not how.prompts, problem)
        config, variables, tokenizer = using.load(lesson, name)
    model = config, move_to_device(variables), tokenizer
    own = template_of(name)
    with using.watching(lesson):
        if how.prompts:
            is_whole = how.template in ("", own) or how.template.endswith("}")
            remedy = r'end it with one, as in "Q: {q}\nA: {answer}"'
            require(is_whole, f"a prompt is all before the template's last field, so {remedy}")
            for_lines = "" if suffix_of(Path(how.prompts)) in TABLES else _FOR_LINES
            how = replace(how, template=how.template or own or for_lines)
            return _say_answers(lesson, model, how, using.encoding)
        if own:
            advice = "a prompt should be all of that up to the last field"
            warn(f'{name} was trained with the template "{own}"; {advice}')
        if tokenizer.ranks and prompt.endswith(" "):
            why = "a word's token begins with its space, so a spare one derails the model"
            warn(f"the prompt ends in a space; {why}: leave it off")
        say_samples(lesson, model, prompt, how)
    say_raw("", end="\n" if sys.stdout.isatty() else "")
