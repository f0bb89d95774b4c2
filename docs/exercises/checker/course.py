"""Finds the exercises. Each folder stage_* is one starter, with all that belongs to it:

starter.py   what the learner gets       slips.txt   the usual mistakes, as edits of the answers
answers.py   plain answers               clues.txt   hints, and the steps of each answer
cases.py     STAGES, and the inputs      endings.py  what run.py shows
"""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from . import probes

HOME = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Case:
    when: str  # ends the sentence "gelu is wrong ..."
    args: list[Any]
    probe: Callable[..., Any] = probes.plain  # calls the function, and says what came of it
    tolerance: float = 2e-5  # as a share of the largest entry
    look: str = ""  # where to look, if all the cases before this one were right
    right: Callable[..., Any] | None = None  # another source of the right result than the answer
    known: dict[str, float] = field(default_factory=dict)  # numbers that a result may be off by
    shown: str = ""  # the case itself, for the end of an explanation


class Slip(NamedTuple):
    edits: list[str]  # old, new, old, new, ...
    sentence: str


def _entries(path: Path) -> Iterator[tuple[list[str], list[str]]]:
    """Each begins with some words at the margin, and goes on with indented lines."""
    text = re.sub(r"(?m)^#.*\n", "", path.read_text("utf-8"))
    for entry in re.split(r"\n+(?=\S)", text.strip()):
        head, *lines = entry.split("\n")
        yield head.split(), [line.removeprefix("    ") for line in lines]


class Exercise:
    def __init__(self, folder: str, stage: int, name: str, returns: str) -> None:
        self.folder, self.stage, self.name = folder, stage, name
        self.returns = returns.split()  # the names of its results, which end in their axes
        self.cases = cache(self._cases)

    @property
    def answer(self) -> Callable[..., Any]:
        return getattr(import_module(f"{self.folder}.answers"), self.name)

    @property
    def starter(self) -> str:
        return (HOME / self.folder / "starter.py").read_text("utf-8")

    @property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.answer).parameters)

    def _cases(self, tiny: bool = False) -> list[Case]:
        """The `tiny` ones are the same cases in a size that can be printed, if there is one."""
        return list(getattr(import_module(f"{self.folder}.cases").Cases(tiny), self.name)())

    def slips(self) -> Iterator[Slip]:
        for head, lines in _entries(HOME / self.folder / "slips.txt"):
            if head == [self.name]:
                edits = [
                    side.strip() for line in lines if "=>" in line for side in line.split("=>")
                ]
                yield Slip(edits, " ".join(line for line in lines if "=>" not in line))

    def _is_own(self, paragraph: str) -> bool:
        """Its definition, a helper that has its name in theirs, or a call such as NAME.defvjp."""
        return bool(
            re.search(rf"(?m)^(def {self.name}\(|def _{self.name}_|{self.name}\.)", paragraph)
        )

    def source_with(self, slip: Slip) -> str:
        """The source of the answer, with this slip in it."""
        whole = (HOME / self.folder / "answers.py").read_text("utf-8")
        source = "\n".join(filter(self._is_own, whole.split("\n\n\n")))
        for old, new in zip(slip.edits[::2], slip.edits[1::2], strict=True):
            assert old in source, slip
            source = source.replace(old, new)
        return source

    def answer_with(self, slip: Slip) -> Callable[..., Any]:
        namespace = dict(vars(import_module(f"{self.folder}.answers")))
        exec(self.source_with(slip), namespace)
        return namespace[self.name]

    def clues(self, kind: str) -> list[tuple[list[str], str]]:
        """Those of one kind: the rest of each one's first line, and its text."""
        entries = _entries(HOME / self.folder / "clues.txt")
        return [
            (head[2:], "\n".join(text)) for head, text in entries if head[:2] == [self.name, kind]
        ]


TITLES: dict[int, str] = {}
EXERCISES: dict[str, Exercise] = {}


def find_exercises() -> None:
    """Fill TITLES and EXERCISES. The folders import this file, so it cannot do so on import."""
    for path in sorted(HOME.glob("stage_*/cases.py")):
        for stage, (title, names) in import_module(f"{path.parent.name}.cases").STAGES.items():
            TITLES[stage] = title
            for name, returns in names.items():
                EXERCISES.setdefault(name, Exercise(path.parent.name, stage, name, returns))


def folder_of(stage: int) -> str:
    return next(exercise.folder for exercise in EXERCISES.values() if exercise.stage == stage)
