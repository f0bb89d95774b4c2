"""The three commands, and the errors that end them."""

import os
import re
import sys
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np

import tpu_utils
from tpu_utils import UserError, require

from . import Lesson
from .commands.flags import Flags, Parser, beginning, fill, make_plan, resolve
from .model import model_folder
from .model.hub import WEIGHTS
from .run import loop, start, validation
from .run.run_folder import where_to_resume
from .run.sample import Sampling, say_samples
from .run.settings import Debug, Encoding, Options, edited_defaults
from .system import console, debugger, hosts
from .system.console import say
from .text import split
from .text.corpus import Corpus

_USAGE = """%(prog)s [train] [TEXT ...] | sample [MODEL] | eval MODEL TEXT ..."""
_EXAMPLES = """GPT-2 in plain jax.numpy.

    python jax_transformer.py                               train on the bundled Shakespeare
    python jax_transformer.py my.txt --out runs/mine        train on your text; again to resume
    python jax_transformer.py my.txt --init gpt2            fine-tune OpenAI's GPT-2
    python jax_transformer.py sample gpt2 --prompt "Once"   continue a prompt
    python jax_transformer.py eval runs/mine other.txt      score a model on a text"""
_REMEDIES = {  # failures that are no bug: a pattern in the message -> what to do
    "RESOURCE_EXHAUSTED|Out of memory|MemoryError": (
        "out of memory: raise --accumulate, add --remat or --shard-adam, lower --n-ctx, "
        "or take a smaller model"
    ),
    "(?si)TPU.*(already in use|resource busy|lockfile)": (
        "another process holds the TPU: end it (it is often a paused pdb or a notebook)"
    ),
    "(?si)Unable to initialize backend 'tpu'.*(too old|version|libtpu.so|not installed)": (
        'JAX cannot start the TPU; run: pip install -U "jax[tpu]"'
    ),
    "Unable to initialize backend 'tpu'": (
        "JAX cannot start the TPU: its own log is in /tmp/tpu_logs"
    ),
}


@dataclass(frozen=True)
class _Using:
    """How to use a trained model."""

    encoding: Encoding = "utf-8"
    dtype: Annotated[str, "of activations: float32 or bfloat16; default: the faster"] = ""
    debug: Debug = False

    def configured(self, lesson: Lesson, config: Any) -> Any:
        dtype = self.dtype or edited_defaults(lesson).get("dtype") or tpu_utils.fast_dtype()
        return fill(lesson.Config, vars(config) | {"dtype": dtype})

    def watching(self, lesson: Lesson) -> AbstractContextManager[None]:
        plain = self.debug or debugger.wants_nans()
        return debugger.plain_inference(lesson) if plain else nullcontext()


@dataclass(frozen=True)
class _Scoring:
    eval_tokens: Annotated[int, "score only this many tokens from the start; 0 is all"] = 0

    def __post_init__(self) -> None:
        require(self.eval_tokens != 1, "--eval-tokens must be at least 2: the first is not scored")


def _bundled_text(lesson: Lesson) -> str:
    """Beside the lesson, or else beside us. data/ is installed as jax_transformer_data/."""
    homes = Path(getattr(lesson, "__file__", __file__)).parent, Path(__file__).parent.parent
    folders = [home / name for home in homes for name in ("data", "jax_transformer_data")]
    found = [path for folder in folders if (path := folder / "shakespeare.txt").exists()]
    require(found, f"there is no {folders[0] / 'shakespeare.txt'}: name a text to train on")
    return os.path.relpath(found[0]) if found[0].is_relative_to(Path.cwd()) else str(found[0])


def _train(lesson: Lesson, texts: list[str], flags: Flags) -> None:
    saved, holder = start.find_save(flags["out"])
    try:
        with hosts.together():
            options = fill(Options, resolve(lesson, flags, saved)[0])
            sources = split.choose_sources(
                texts or [_bundled_text(lesson)],
                options.val,
                Path(options.out),
                format_1=bool(saved and saved.format_1_split),
            )
            tokens = split.listed(sources.token_files())
            plan = make_plan(lesson, flags, saved, tokens)
        began = beginning(lesson, texts, flags)
        starting_line = start.prepare(lesson, plan, sources, began, saved, holder)
    except UserError as error:
        if saved is None:
            raise
        raise UserError(f"{error}; {saved.how_to_resume(Path(flags['out']))}") from None
    if not loop.run(lesson, starting_line):
        sys.exit(130)


def _newest_run() -> Path:
    runs = sorted(Path("runs").glob(f"*/{WEIGHTS}"), key=os.path.getmtime)
    require(runs, "there is no run in runs/: train one, or name a model such as gpt2")
    return runs[-1].parent


def _sample(lesson: Lesson, words: list[str], flags: Flags) -> None:
    require(len(words) <= 1, "sample takes one MODEL: put the text to continue after --prompt")
    using, how = fill(_Using, flags), fill(Sampling, flags)
    with hosts.together():
        prompt = how.read_prompt(using.encoding)
        model = words[0] if words else _newest_run()
        config, variables, tokenizer = model_folder.read_model(lesson, model, console.alert)
    config, variables = using.configured(lesson, config), model_folder.move_to_device(variables)
    with using.watching(lesson):
        say_samples(lesson, (config, variables, tokenizer), prompt, how)
    say("", end="\n" if sys.stdout.isatty() else "")


def _eval(lesson: Lesson, words: list[str], flags: Flags) -> None:
    require(len(words) >= 2, "eval takes a MODEL, then the text to score")
    using, limit = fill(_Using, flags), fill(_Scoring, flags).eval_tokens
    with hosts.together():
        sources = split.files_to_score(words[1:])
        config, variables, tokenizer = model_folder.read_model(lesson, words[0], console.alert)
        corpus = Corpus(sources, tokenizer, using.encoding).section(0, limit or None)
        split.require_tokens(corpus, 2)
        fingerprint = corpus.fingerprint()
    config = using.configured(lesson, config)
    start.require_agreement(asdict(config) | {"the text": fingerprint})
    mesh = tpu_utils.make_mesh()
    variables = tpu_utils.replicate(variables, mesh)
    with using.watching(lesson):
        nats = validation.mean_loss(lesson, config, variables, corpus, mesh)
    per_token = f"loss {nats:.4f}  perplexity {np.exp(nats):.2f}"
    per_byte = f"bits per byte {validation.bits_per_byte(nats, corpus):.4f}"
    say(f"{per_token}  {per_byte}  ({len(corpus):,} tokens)")


def _dispatch(lesson: Lesson, argv: list[str]) -> None:
    commands: dict[str, Any] = {  # each with the dataclasses whose fields are its flags
        "train": (_train, [Options, lesson.Config, lesson.Recipe]),
        "sample": (_sample, [Sampling, _Using]),
        "eval": (_eval, [_Scoring, _Using]),
    }
    name = argv.pop(0) if argv and argv[0] in commands else "train"
    command, kinds = commands[name]
    words, flags = Parser(f"flags of {name}", kinds, _USAGE, _EXAMPLES).flags(argv)
    flags["out"] = flags.get("out") or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    hosts.initialize()
    with hosts.exit_if_a_host_is_lost(lambda: where_to_resume(Path(flags["out"]))):
        command(lesson, words, flags)


def _cause(error: Exception) -> str:
    """The start of the message on one line: there are the sizes, or the pid of the TPU's holder."""
    words = " ".join(str(error).split()) or type(error).__name__
    return words if len(words) <= 600 else f"{words[:600]} ..."


def main(lesson: Lesson, argv: Sequence[str]) -> None:
    """Run a command line. A user's mistake ends in a line or two; a bug keeps its traceback."""
    console.prepare_streams()
    try:
        _dispatch(lesson, list(argv))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        console.drop_output()
        sys.exit(141)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except (RuntimeError, ValueError, MemoryError) as error:
        for pattern, remedy in _REMEDIES.items():
            if re.search(pattern, f"{type(error)} {error}"):
                sys.exit(f"error: {remedy} ({_cause(error)})")
        raise
