"""Try an exercise, and work out what to say of it."""

import inspect
import sys
import textwrap
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple

from .course import EXERCISES, Case
from .errors import explain_error, own_frames
from .explanation import explanation
from .failure import Failure, right_result, sizes_of
from .probes import differentiated, jitted


class Verdict(NamedTuple):
    word: str  # right, wrong or to do
    explain: Callable[[], str] = str  # it takes time, and only the first is shown
    cause: str = ""  # the earlier exercise that it calls, if that is to blame


def load(path: str) -> ModuleType:
    """Run a learner's file, or end with the reason why it does not run."""
    mine = sys.modules["_mine"] = ModuleType("_mine")
    mine.__file__ = path
    sys.path.append(str(Path(path).parent))
    try:
        exec(compile(Path(path).read_text("utf-8-sig"), path, "exec"), vars(mine))
    except UnicodeDecodeError:
        sys.exit(f"error: {path} is not UTF-8, which Python needs. Save it as that.")
    except BdbQuit:
        raise
    except (Exception, SystemExit) as error:
        print(f"{path} does not run.\n{textwrap.indent(explain_error(error, path), '  ')}")
        sys.exit(1)
    return mine


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


class Judge:
    """Gives the verdicts on one learner's file."""

    def __init__(self, mine: ModuleType) -> None:
        self.mine = mine
        self.path = str(mine.__file__)
        self.attempt = cache(self._try)

    def _code(self, name: str) -> CodeType | None:
        code = getattr(inspect.unwrap(vars(self.mine).get(name, len)), "__code__", None)
        return code if code and code.co_filename == self.path else None

    def _used_by(self, name: str) -> set[str]:
        """The names in a function, and in the learner's functions that it names."""
        found: set[str] = set()
        waiting = [name]
        while waiting:
            code = self._code(waiting.pop())
            new = set(_names_in(code) if code else ()) - found
            found |= new
            waiting += new
        return found

    def _to_do(self, name: str, error: NotImplementedError) -> Verdict:
        frames = own_frames(error, self.path)
        empty = frames[-1].name if frames else name
        place = f", at line {frames[-1].lineno} of {self.path}" if frames else ""
        if empty != name and empty in EXERCISES:
            return Verdict(
                "to do", lambda: f"{name} calls {empty}, which is still to do{place}.", empty
            )
        return Verdict("to do", lambda: f"Write {name} next{place}. Its docstring says how.")

    def _wrong(self, name: str, case: Case, explain: Callable[[], str]) -> Verdict:
        """An earlier mistake shows in every function that calls it, so we look for that first."""
        for earlier in list(EXERCISES)[: list(EXERCISES).index(name)]:
            is_near = EXERCISES[earlier].folder == EXERCISES[name].folder
            if is_near and earlier in self._used_by(name):
                verdict = self.verdict(earlier, case.probe in (jitted, differentiated))
                if verdict.word == "wrong":
                    return verdict._replace(cause=verdict.cause or earlier)
        heading = f"{name} is wrong {case.when}".strip()
        return Verdict("wrong", lambda: f"{heading}.\n{explain()}\n\n{case.shown}".rstrip())

    def _try(self, name: str, index: int) -> Verdict | None:
        exercise, function = EXERCISES[name], vars(self.mine)[name]
        case = exercise.cases()[index]
        right_result(exercise, index)  # outside the `try`, since an error here is not the learner's
        try:
            yours = case.probe(function, *case.args)
            failure = Failure(exercise, function, index, yours, self.path)
            if not failure.wrong:
                return None
        except BdbQuit:
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, NotImplementedError) and not str(error):
                return self._to_do(name, error)
            sizes = sizes_of(exercise, case)
            case = case if index else replace(case, when="")  # it would fail in any other too
            explain = partial(explain_error, error, self.path, sizes, exercise.starter)
            return self._wrong(name, case, explain)
        return self._wrong(name, case, partial(explanation, failure))

    def verdict(self, name: str, is_thorough: bool = True) -> Verdict:
        if name not in vars(self.mine):
            starter = f"{EXERCISES[name].folder}/starter.py"
            return Verdict("to do", lambda: f"{self.path} has no {name}. Copy it from {starter}.")
        for index, case in enumerate(EXERCISES[name].cases()):
            if is_thorough or case.probe not in (jitted, differentiated):  # those take the time
                if verdict := self.attempt(name, index):
                    return verdict
        return Verdict("right")
