"""What check.py does for this stage: list the bugs, write one, give hints, and judge a repair."""

import sys
import textwrap
from pathlib import Path

from checker.errors import explain_error
from checker.verdicts import load

from .judge import complaint
from .program import Bug, number_in, source
from .slow import SLOW
from .wrong import WRONG

BUGS = dict(enumerate(WRONG + SLOW, 1))


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 96, initial_indent="  ", subsequent_indent="  ")


def _hints_seen(path: Path) -> Path:
    """A hidden file beside the program, which has a character for each."""
    return path.with_name(f".{path.name}.hints")


def say_list() -> None:
    print(f"Stage 8: find the bug. 1 to {len(WRONG)} are wrong, and the rest are right but slow.")
    for number, bug in BUGS.items():
        print(f"{number:>4}  {textwrap.shorten(bug.symptom, 90, placeholder=' ...')}")
    print("Write one to a new file with --bug, as in: check.py bug1.py --bug 1")


def write(path: Path, number: int) -> None:
    if path.suffix != ".py":
        sys.exit(f"error: name a Python file, such as bug{number}.py, and not {path}")
    if path.exists():
        sys.exit(f"error: {path} exists. To check it, leave out --bug, or else name another file.")
    text = source(number, BUGS[number])
    with open(path, "x", encoding="utf-8") as file:
        file.write(text)
    _hints_seen(path).unlink(missing_ok=True)
    print(f"Wrote bug {number} to {path}. Read its first lines, and run it.")


def bug_in(path: Path) -> Bug | None:
    return BUGS.get(number_in(path.read_text("utf-8", "replace"))) if path.is_file() else None


def pdb_commands(bug: Bug, path: Path) -> list[str]:
    """`LINE some code` becomes the number of the last line that has this code."""
    lines = path.read_text("utf-8").splitlines()

    def numbered(command: str) -> str:
        before, _, code = command.partition("LINE ")
        numbers = [str(i) for i, line in enumerate(lines, 1) if code and code in line]
        return before + numbers[-1] if numbers else command

    return list(map(numbered, bug.commands))


def say_hints(bug: Bug, path: Path, more: int) -> None:
    """Those that have been seen, and so many more."""
    with open(_hints_seen(path), "a") as file:
        count = file.tell() + file.write("." * more)
    typed = "".join(f"\n    (Pdb) {command}" for command in pdb_commands(bug, path))
    hints = [
        f"What to measure:\n{_wrapped(bug.measure)}",
        f"How to see it:\n    $ python -m pdb {path}{typed}\n{_wrapped(bug.look)}",
        f"The cause:\n{_wrapped(bug.cause)}",
    ]
    print("\n\n".join(hints[:count]))
    if count < len(hints):
        print("\nFor more, give --hint again.")


def is_mended(bug: Bug, path: Path) -> bool:
    mine = load(str(path))
    try:
        problem = complaint(mine)
    except Exception as error:
        print(f"{path} does not run.\n{textwrap.indent(explain_error(error, str(path)), '  ')}")
        return False
    verdict = f"is not mended yet.\n{_wrapped(problem)}" if problem else "is mended."
    print(f"{path} {verdict}\n{_wrapped('For help, add --hint.' if problem else bug.moral)}")
    return not problem
