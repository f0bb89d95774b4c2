"""Check your exercises:  python docs/exercises/check.py mine.py [NAME ...]

If there is no such file, this writes the starter to it. With names, it checks only those exercises.
Its status is 0 only if all that it checked are right.
"""

import shlex
import sys
import textwrap
from bdb import BdbQuit
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(1, str(HERE.parent.parent))  # for the lesson

import jax
from checker.cases import RETURNS, STAGES
from checker.verdicts import Judge, Verdict, load


def write_starter(path: str) -> None:
    if not path.endswith(".py"):
        sys.exit(f"error: there is no {path}. Name a Python file, such as mine.py, first.")
    starter = (HERE / "starter.py").read_bytes()
    with open(path, "xb") as file:
        file.write(starter)
    print(f"Wrote the starter to {path}.\n")


def check(path: str, names: list[str]) -> bool:
    judge = Judge(load(path))
    verdicts: dict[str, Verdict] = {}
    for number, (title, exercises) in enumerate(STAGES.items(), 1):
        chosen = [name for name in exercises if name in names]
        if chosen:
            print(title)
        for name in chosen:
            verdict = verdicts[name] = judge.verdict(name)
            cause = f"  (it needs {verdict.cause})" if verdict.cause else ""
            print(f"  {name:<24}{verdict.word}{cause}", flush=True)
        if len(chosen) == len(exercises) and all(v.word == "right" for v in verdicts.values()):
            script = Path(sys.argv[0]).with_name("run.py").as_posix()
            print(f"  See it run:  {shlex.join(['python', script, path, str(number)])}")

    unfinished = [verdict for verdict in verdicts.values() if verdict.word != "right"]
    if unfinished:
        heading, _, rest = unfinished[0].explain().partition("\n")
        print(f"\n{heading}\n{textwrap.indent(rest, '  ')}".rstrip())
    print(f"\n{len(verdicts) - len(unfinished)} of {len(verdicts)} right")
    return not unfinished


def main(words: list[str]) -> None:
    if not words or words[0].startswith("-"):
        sys.exit(__doc__)
    path, *names = words
    for name in names:
        if name not in RETURNS:
            sys.exit(f"error: there is no exercise {name!r}. They are: {', '.join(RETURNS)}")
    try:
        if not Path(path).exists():
            write_starter(path)
        sys.exit(0 if check(path, names or list(RETURNS)) else 1)
    except OSError as error:
        sys.exit(f"error: {path}: {error.strerror}")
    except (BdbQuit, KeyboardInterrupt):
        sys.exit(1)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    with suppress(AttributeError):  # a JAX without this option is only slower
        jax.config.update("jax_disable_most_optimizations", True)
    main(sys.argv[1:])
