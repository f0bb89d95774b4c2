"""The command line: which command to run, and the errors that end it."""

import os
import re
import signal
import sys
import time
from bdb import BdbQuit
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Any

from tpu_utils import UserError

from . import Lesson
from .commands import compare, evaluate, sample, train
from .commands.flags import Parser
from .commands.using import Using
from .run.saved import where_to_resume
from .run.settings import Options
from .system import console, endings, hosts, joining

_USAGE = """%(prog)s [train] [TEXT ...] | sample [MODEL] | eval MODEL TEXT ... | compare RUN ..."""
_EXAMPLES = """GPT-2 in plain jax.numpy.

    python jax_transformer.py                               train on the bundled Shakespeare
    python jax_transformer.py my.txt --out runs/mine        train on your text; again to resume
    python jax_transformer.py my.txt --init gpt2            fine-tune OpenAI's GPT-2
    python jax_transformer.py sample gpt2 --prompt "Once"   continue a prompt
    python jax_transformer.py eval runs/mine other.txt      score a model on a text
    python jax_transformer.py compare runs                  set runs side by side"""
_REMEDIES = {  # failures that are no bug: a pattern in the message -> what to do
    "RESOURCE_EXHAUSTED|Out of memory|MemoryError": (
        "out of memory: raise --accumulate, add --remat or --shard-adam, lower --n-ctx, "
        "or take a smaller model"
    ),
    "(?si)TPU.*(already in use|resource busy|lockfile)": (
        "another process holds the TPU: end it (it is often a paused pdb or a notebook), "
        "or if you have just killed it, wait half a minute"
    ),
    "(?si)Unable to initialize backend 'tpu'.*(too old|version|libtpu.so|not installed)": (
        'JAX cannot start the TPU; run: pip install -U "jax[tpu]"'
    ),
    "Unable to initialize backend 'tpu'": "JAX cannot start the TPU: its log is in /tmp/tpu_logs",
}


def _dispatch(lesson: Lesson, argv: list[str]) -> None:
    commands: dict[str, Any] = {  # each with the dataclasses whose fields are its flags
        "train": (train.main, [Options, lesson.Config, lesson.Recipe]),
        "sample": (sample.main, [sample.Sampling, Using]),
        "eval": (evaluate.main, [evaluate.Scoring, Using]),
        "compare": (compare.main, []),
    }
    name = argv.pop(0) if argv and argv[0] in commands else "train"
    command, kinds = commands[name]
    words, flags = Parser(f"flags of {name}", kinds, _USAGE, _EXAMPLES).flags(argv)
    flags["out"] = flags.get("out") or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    if name == "compare":  # it only reads files: it needs no other host, and leaves the TPU alone
        with hosts.alone():
            return command(lesson, words, flags)
    joining.initialize()
    remedy = partial(where_to_resume, Path(flags["out"]))
    with endings.advising(remedy) if hosts.is_pod() else nullcontext():
        command(lesson, words, flags)


def main(lesson: Lesson, argv: Sequence[str]) -> None:
    """Run a command line. A user's mistake ends in a line or two; a bug keeps its traceback."""
    console.prepare_streams()
    try:
        _dispatch(lesson, list(argv))
    except BdbQuit:  # `q` in pdb. Under `python -m pdb`, it must go on up to the debugger.
        sys.excepthook = lambda *error: None
        raise
    except KeyboardInterrupt:
        if vars(lesson).get("__name__") == "__main__" and not hasattr(sys, "ps1"):  # no notebook
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python waits for a compiler's thread
        sys.exit(130)
    except BrokenPipeError:
        console.drop_output()
        sys.exit(141)
    except (UserError, OSError) as error:
        sys.exit(f"error: {console.visible(str(error))}")
    except (RuntimeError, ValueError, MemoryError) as error:
        for pattern, remedy in _REMEDIES.items():
            if re.search(pattern, f"{type(error)} {error}"):
                cause = shorten(str(error), 600, placeholder=" ...")  # it has sizes, or a pid
                sys.exit(f"error: {remedy} ({cause or type(error).__name__})")
        raise
