"""Check your exercises. If there is no FILE, this writes a starter to it.

Its status is 0 only if all that it checked are right.
"""

import argparse
import shlex
import sys
import textwrap
from bdb import BdbQuit
from collections import Counter
from contextlib import suppress
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent.parent))  # for the lesson

import jax
from checker.course import EXERCISES, HOME, TITLES, find_exercises, folder_of
from checker.verdicts import Judge, Verdict, load
from stage_8_bugs import commands as bugs

find_exercises()


def write_starter(path: str, folder: str) -> None:
    if not path.endswith(".py"):
        sys.exit(f"error: there is no {path}. Name a Python file, such as my_answers.py, first.")
    starter = (HOME / folder / "starter.py").read_bytes()
    with open(path, "xb") as file:
        file.write(starter)
    print(f"Wrote the starter to {path}.\n")


def check(path: str, names: list[str]) -> bool:
    """With no names, all those of the starter that the file has the most of."""
    mine = load(path)
    if not names:
        counts = Counter[str]()
        for name, exercise in EXERCISES.items():
            counts[exercise.folder] += name in vars(mine)
        names = [
            name
            for name in EXERCISES
            if EXERCISES[name].folder == max(counts, key=counts.__getitem__)
        ]
    judge, verdicts = Judge(mine), dict[str, Verdict]()
    for stage, title in TITLES.items():
        whole = [name for name in EXERCISES if EXERCISES[name].stage == stage]
        if chosen := [name for name in whole if name in names]:
            print(f"Stage {stage}: {title}")
        for name in chosen:
            verdict = verdicts[name] = judge.verdict(name)
            cause = f"  (it needs {verdict.cause})" if verdict.cause else ""
            print(f"  {name:<24}{verdict.word}{cause}", flush=True)
        if chosen == whole and all(verdict.word == "right" for verdict in verdicts.values()):
            script = Path(sys.argv[0]).with_name("run.py").as_posix()
            print(f"  See it run:  {shlex.join(['python', script, path, str(stage)])}")

    unfinished = [verdict for verdict in verdicts.values() if verdict.word != "right"]
    if unfinished:
        heading, _, rest = unfinished[0].explain().partition("\n")
        print(f"\n{heading}\n{textwrap.indent(rest, '  ')}".rstrip())
    print(f"\n{len(verdicts) - len(unfinished)} of {len(verdicts)} right")
    return not unfinished


def show_hints(names: list[str]) -> None:
    for name in names:
        hints = [text for _, text in EXERCISES[name].clues("hint")]
        text = "\n".join(hints) or "Its docstring says all that there is to say."
        print(f"{name}\n{textwrap.indent(text, '  ')}")


def _exercises(path: str, names: list[str], stage: int | None, wants_hints: bool) -> None:
    for name in names:
        if name not in EXERCISES:
            sys.exit(f"error: there is no exercise {name!r}. They are: {', '.join(EXERCISES)}")
    if wants_hints:
        return show_hints(names) if names else sys.exit("error: --hint needs an exercise's name")
    names = names or [name for name in EXERCISES if EXERCISES[name].stage == stage]
    if not Path(path).exists():
        write_starter(path, EXERCISES[names[0]].folder if names else folder_of(1))
    sys.exit(0 if check(path, names) else 1)


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", metavar="FILE", help="your answers, such as my_answers.py")
    parser.add_argument("names", metavar="NAME", nargs="*", default=[], help="check only these")
    stages = sorted([*TITLES, 8])
    parser.add_argument("--stage", type=int, choices=stages, help="write or check this stage")
    parser.add_argument("--bug", type=int, choices=bugs.BUGS, help="write this program of stage 8")
    parser.add_argument("--hint", action="count", help="for NAME, or the next one for a bug")
    flags = parser.parse_intermixed_args(words)
    try:
        if flags.bug:
            bugs.write(Path(flags.file), flags.bug)
        elif bug := bugs.bug_in(Path(flags.file)):
            if flags.hint:
                return bugs.say_hints(bug, Path(flags.file), flags.hint)
            sys.exit(0 if bugs.is_mended(bug, Path(flags.file)) else 1)
        elif flags.stage == 8:
            bugs.say_list()
        else:
            _exercises(flags.file, flags.names, flags.stage, flags.hint)
    except OSError as error:
        sys.exit(f"error: {flags.file}: {error.strerror}")
    except (BdbQuit, KeyboardInterrupt):
        sys.exit(1)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    with suppress(AttributeError):  # a JAX without this option is only slower
        jax.config.update("jax_disable_most_optimizations", True)
    main(sys.argv[1:])
