"""`sample`: from a prompt to text on the screen."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tpu_utils import require

from .. import Lesson
from ..model.hub import WEIGHTS
from ..model.model_folder import move_to_device
from ..run.settings import Flags, fill
from ..system import hosts
from ..system.console import say, say_sampled, warn
from ..text.text_files import decode, read_text
from ..text.tokenizer import Tokenizer
from .using import Using

if TYPE_CHECKING:
    from jax_transformer import Config, Variables


@dataclass(frozen=True)
class Sampling:
    """What to continue, and how."""

    prompt: Annotated[str, "text to continue"] = ""
    prompt_file: Annotated[str, "file with the text to continue; - is stdin"] = ""
    samples: Annotated[int, "how many continuations"] = 1
    tokens: Annotated[int, "how many tokens to add, at most"] = 200
    temperature: Annotated[float, "0 takes the likeliest token; 1 is the model's own odds"] = 0.8
    top_k: Annotated[int, "choose among this many likeliest tokens; 0 is all"] = 0
    top_p: Annotated[float, "choose among the likeliest tokens that add up to this"] = 1.0
    seed: Annotated[int, "of the random choices"] = 0

    def __post_init__(self) -> None:
        require(not (self.prompt and self.prompt_file), "give --prompt or --prompt-file, not both")
        require(self.samples > 0, "--samples must be above 0")
        require(self.top_p <= 1, "--top-p must be from 0 to 1")

    def read_prompt(self, encoding: str) -> str:
        if self.prompt_file == "-":
            return "".join(decode(io.BytesIO(sys.stdin.buffer.read()), "stdin", encoding))
        if self.prompt_file:
            return "".join(read_text(Path(self.prompt_file), encoding))
        return self.prompt


def continue_text(
    lesson: Lesson,
    model: tuple[Config, Variables, Tokenizer],
    prompt: str,
    how: Sampling,
) -> Iterator[str]:
    """The prompt and its continuation, piece by piece."""
    config, variables, tokenizer = model
    ids = tokenizer.encode(prompt)
    more = lesson.generate(
        config,
        variables,
        ids or [tokenizer.start],
        tokens=how.tokens,
        temperature=how.temperature,
        top_k=how.top_k,
        top_p=how.top_p,
        seed=how.seed,
        end=tokenizer.end,
        banned=tokenizer.unused(config.n_vocab),
    )
    return tokenizer.stream(chain(ids, more))


def _say_samples(
    lesson: Lesson, model: tuple[Config, Variables, Tokenizer], prompt: str, how: Sampling
) -> None:
    """Sample i has the seed `how.seed + i`, so each can be made again by itself."""
    if model[2].ranks and prompt.endswith(" "):
        why = "a word's token begins with its space, so a spare one derails the model"
        warn(f"the prompt ends in a space; {why}: leave it off")
    for i in range(how.samples):
        if i:
            say("\n" + "-" * 40)
        say_sampled(continue_text(lesson, model, prompt, replace(how, seed=how.seed + i)))


def _newest_run() -> Path:
    runs = sorted(Path("runs").glob(f"*/{WEIGHTS}"), key=os.path.getmtime)
    require(runs, "there is no run in runs/: train one, or name a model such as gpt2")
    return runs[-1].parent


def main(lesson: Lesson, words: list[str], flags: Flags) -> None:
    require(len(words) <= 1, "sample takes one MODEL: put the text to continue after --prompt")
    using, how = fill(Using, flags), fill(Sampling, flags)
    with hosts.together():
        prompt = how.read_prompt(using.encoding)
        config, variables, tokenizer = using.load(lesson, words[0] if words else _newest_run())
    with using.watching(lesson):
        _say_samples(lesson, (config, move_to_device(variables), tokenizer), prompt, how)
    say("", end="\n" if sys.stdout.isatty() else "")
