"""The first diagnosis: is it one of the usual mistakes?"""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from . import probes
from .course import Case
from .failure import Failure, Inconclusive, attempt, quickly, right_result
from .findings import Finding, Kind
from .probes import Function


def thrown_away(failure: Failure) -> Iterator[Finding]:
    """A line such as `A.at[i].set(x)`, with no name for its result."""
    tree = ast.parse(Path(failure.path).read_text("utf-8-sig"))
    own = [node for node in ast.walk(tree) if getattr(node, "name", "") == failure.exercise.name]
    for line in (node for function in own for node in ast.walk(function)):
        if isinstance(line, ast.Expr) and re.match(r"[\w\[\]]+\.(at\[|scope\()", ast.unparse(line)):
            yield Finding(Kind.THROWN_AWAY, line=line.lineno)


def _is_ordinary(case: Case) -> bool:
    """It is quick, and two ways to write the same slip will round alike in it."""
    is_slow = case.probe in (probes.jitted, probes.differentiated)
    return case.tolerance <= Case.tolerance and not is_slow


def _explains(failure: Failure, slipped: Function) -> bool:
    """It must give the learner's result here, and wherever else both give plain numbers."""

    def result(function: Function, case: Case) -> Any:
        return attempt(quickly(case), function, *case.args)

    def agree(one: Any, other: Any, case: Case) -> bool:
        return not any(part.is_wrong for part in failure.compared(one, other, case))

    if not agree(failure.yours, result(slipped, failure.case), failure.case):
        return False
    for index, case in enumerate(failure.exercise.cases()):
        if index < failure.index and case.probe in (probes.plain, failure.case.probe):
            if not agree(result(slipped, case), right_result(failure.exercise, index), case):
                return False
        elif index > failure.index and case.probe is failure.case.probe and _is_ordinary(case):
            both = result(failure.function, case), result(slipped, case)
            arrays = [A for A in jax.tree.leaves(both) if isinstance(A, probes.ARRAYS)]
            if all(np.isfinite(np.asarray(A)).all() for A in arrays) and not agree(*both, case):
                return False
    return True


def known_slips(failure: Failure) -> Iterator[Finding]:
    """Those of slips.txt that give the same results as the learner's function."""
    for slip in failure.exercise.slips():
        with suppress(Inconclusive):
            if _explains(failure, failure.exercise.answer_with(slip)):
                yield Finding(Kind.SLIP, slip=slip.sentence)
