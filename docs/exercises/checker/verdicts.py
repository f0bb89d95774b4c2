"""Try an exercise, and work out what to say of it."""

import inspect
import re
import sys
import textwrap
import traceback
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import answers

from .cases import DISTINCT, RETURNS, TINY, Case, Sizes, cases
from .differences import difference, inputs
from .probes import Mistake, differentiated, jitted
from .slips import ERRORS, SLIPS, Slip

_AUTOMATIC = {"grad", "value_and_grad", "vjp", "jvp", "linearize", "jacrev", "jacfwd", "jacobian"}


class Verdict(NamedTuple):
    word: str  # right, wrong or to do
    explain: Callable[[], str] = str  # it takes time, and only the first is shown
    cause: str = ""  # the earlier exercise that it calls, if that is to blame


def _filled(text: str) -> str:
    return textwrap.fill(text, 96)


def with_slip(slip: Slip) -> str:
    """The source of the right answer, with this slip in it."""
    source = inspect.getsource(getattr(answers, slip.exercise))
    for old, new in zip(slip.edits[::2], slip.edits[1::2], strict=True):
        assert old in source, slip
        source = source.replace(old, new)
    return source


@cache
def _right(name: str, sizes: Sizes, index: int) -> Any:
    case = cases(name, sizes)[index]
    return case.probe(getattr(answers, name), *case.args)


def _name_the_slip(name: str, index: int, yours: Any) -> str | None:
    """A known slip explains a result if it passes the earlier cases, and then gives that result."""

    def agrees(function: Callable[..., Any], case: Case, result: Any) -> bool:
        slipped = case.probe(function, *case.args)
        return not difference(RETURNS[name], result, slipped, case.tolerance)

    results = [_right(name, DISTINCT, earlier) for earlier in range(index)] + [yours]
    for slip in SLIPS:
        if slip.exercise == name:
            namespace = dict(vars(answers))
            exec(with_slip(slip), namespace)
            if all(map(partial(agrees, namespace[name]), cases(name), results)):
                return slip.sentence
    return None


def _example(name: str, function: Callable[..., Any], index: int, found: str) -> str:
    """The same case in a size that can be read, if it fails there too."""
    case, tiny = cases(name)[index], cases(name, TINY)[index]
    if not re.search(r"differs in|and should be [-\d]", found):
        return found
    try:
        yours = tiny.probe(function, *tiny.args)
        in_tiny = difference(RETURNS[name], yours, _right(name, TINY, index), tiny.tolerance)
    except Exception:  # a second mistake, which can wait
        in_tiny = None
    names = list(inspect.signature(getattr(answers, name)).parameters)
    return f"{inputs(names, (tiny if in_tiny else case).args)}\n{in_tiny or found}"


def _explain(name: str, function: Callable[..., Any], index: int, yours: Any, found: str) -> str:
    sentence = _name_the_slip(name, index, yours)
    if sentence is None:
        return _example(name, function, index, found)
    return _filled(sentence) if "differs in" in found else f"{found}\n{_filled(sentence)}"


def _own_frames(error: BaseException, path: str) -> list[traceback.FrameSummary]:
    return [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]


def explain_error(error: BaseException, path: str) -> str:
    """The learner's own lines, the message, and what it usually means."""
    if isinstance(error, Mistake):
        return _filled(str(error))
    if isinstance(error, SyntaxError):
        return "".join(traceback.format_exception_only(error)).rstrip()
    frames = _own_frames(error, path)[-3:]
    lines = [f"{path}, line {at.lineno}, in {at.name}:\n    {at.line}" for at in frames]
    first_line = str(error).partition("\n")[0]
    message = f"{type(error).__name__}: {first_line}"
    hints = [hint for pattern, hint in ERRORS.items() if re.search(pattern, message)]
    return "\n".join([*lines, _filled(message), *map(_filled, hints[:1])])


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
        frames = _own_frames(error, self.path)
        empty = frames[-1].name if frames else name
        place = f", at line {frames[-1].lineno} of {self.path}" if frames else ""
        if empty != name and empty in RETURNS:
            return Verdict(
                "to do", lambda: f"{name} calls {empty}, which is still to do{place}.", empty
            )
        return Verdict("to do", lambda: f"Write {name} next{place}. Its docstring says how.")

    def _wrong(self, name: str, case: Case, explain: Callable[[], str]) -> Verdict:
        """An earlier mistake shows in every function that calls it, so we look for that first."""
        for earlier in list(RETURNS)[: list(RETURNS).index(name)]:
            if earlier in self._used_by(name):
                verdict = self.verdict(earlier, case.probe in (jitted, differentiated))
                if verdict.word == "wrong":
                    return verdict._replace(cause=verdict.cause or earlier)
        heading = f"{name} is wrong {case.when}".strip()
        return Verdict("wrong", lambda: f"{heading}.\n{explain()}")

    def _try(self, name: str, index: int) -> Verdict | None:
        case = cases(name)[index]
        function = vars(self.mine)[name]
        try:
            yours = case.probe(function, *case.args)
            found = difference(RETURNS[name], yours, _right(name, DISTINCT, index), case.tolerance)
        except BdbQuit:
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, NotImplementedError) and not str(error):
                return self._to_do(name, error)
            return self._wrong(name, case, partial(explain_error, error, self.path))
        if found is None:
            return None
        return self._wrong(name, case, partial(_explain, name, function, index, yours, found))

    def verdict(self, name: str, is_thorough: bool = True) -> Verdict:
        if name not in vars(self.mine):
            return Verdict("to do", lambda: f"{self.path} has no {name}. Copy it from starter.py.")
        if name.endswith("_backward") and (automatic := self._used_by(name) & _AUTOMATIC):
            why = f"It uses jax.{min(automatic)}. In this stage, you apply the chain rule yourself."
            return Verdict("wrong", lambda: f"{name} is wrong.\n{why}")
        for index, case in enumerate(cases(name)):
            if is_thorough or case.probe not in (jitted, differentiated):  # those take the time
                if verdict := self.attempt(name, index):
                    return verdict
        return Verdict("right")
