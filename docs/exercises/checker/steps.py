"""Diagnoses that look inside: at the steps of the answer, and at all that the learner computes."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from . import probes, programs
from .course import EXERCISES
from .failure import Failure, attempt
from .findings import Finding, Kind
from .programs import Operation
from .relations import close, factor, scaled


def _operations(failure: Failure) -> list[Operation]:
    others = EXERCISES.keys() - {failure.exercise.name}
    place = partial(programs.place_of, path=failure.path, skipped=others)
    return attempt(programs.operations, failure.function, failure.case.args, place)


def _right_steps(failure: Failure) -> dict[str, Any]:
    """The local variables of the answer, as it returns."""
    found = {}

    def watch(frame: Any, event: str, _: Any) -> None:
        if event == "return" and frame.f_code.co_name == failure.exercise.name:
            found.update(frame.f_locals)

    sys.setprofile(watch)
    try:
        probes.plain(failure.exercise.answer, *failure.case.args)
    finally:
        sys.setprofile(None)
    return found


def _nans(operations: list[Operation]) -> Iterator[Finding]:
    """Where each is made from numbers, and how."""
    for name, place, given, result in operations:
        if not np.isnan(result).any() or not given or any(np.isnan(A).any() for A in given):
            continue
        sign = {"add": "+", "sub": "-", "mul": "*", "div": "/"}.get(name)
        if sign and len(given) == 2:
            left, right = (np.broadcast_to(A, result.shape)[np.isnan(result)][0] for A in given)
            yield Finding(
                Kind.NAN_OF_TWO, place=place, left=float(left), sign=sign, right=float(right)
            )
        elif np.isneginf(given[0]).any() and name in ("dot_general", "reduce_sum"):
            yield Finding(Kind.NAN_OF_A_SUM, place=place)
        elif np.isneginf(given[0]).any():  # it is a softmax
            yield Finding(Kind.NAN_OF_TWO, place=place, left=-np.inf, sign="-", right=-np.inf)
        elif name in ("sqrt", "rsqrt", "log"):
            yield Finding(Kind.NAN_OF_ONE, place=place, operation=name, least=float(given[0].min()))


def not_finite(failure: Failure) -> Iterator[Finding]:
    operations = _operations(failure)
    for name, place, given, result in operations:
        if name in ("exp", "pow", "integer_pow") and np.isposinf(result).any():
            yield Finding(Kind.OVERFLOW, place=place, operation=name, largest=float(given[0].max()))
            return
        if name == "log" and np.isinf(result).any() and not np.isinf(given[0]).any():
            yield Finding(Kind.LOG_OF_ZERO, place=place)
            return
    firsts: dict[str, Finding] = {}
    for finding in _nans(operations):
        firsts.setdefault(finding.facts["place"], finding)
    yield from list(firsts.values())[:2]
    sums = [
        [made.facts.get(name) for name in ("left", "sign", "right")] for made in firsts.values()
    ]
    if [-np.inf, "-", -np.inf] in sums:
        yield Finding(Kind.WHOLE_ROW_HIDDEN)
    elif [0, "/", 0] in sums and failure.wrong[0].axes:
        yield Finding(Kind.UNDERFLOW)


def terms(failure: Failure) -> Iterator[Finding]:
    """If the right result is a sum, perhaps the learner's has its terms in other amounts."""
    part = failure.wrong[0]
    clues = [
        (words[1], text)
        for words, text in failure.exercise.clues("term")
        if words[0] == part.name.removeprefix("the ")
    ]
    if not (clues and part.is_comparable and np.isfinite(part.yours).all()):
        return
    steps = _right_steps(failure)
    arrays = [np.broadcast_to(eval(code, {}, steps), part.right.shape) for code, _ in clues]
    columns = np.reshape(arrays, (len(arrays), part.right.size)).T.astype(float)
    amounts = np.linalg.lstsq(columns, part.yours.ravel(), rcond=None)[0]
    if close(columns @ amounts, part.yours.ravel()) and np.ptp(amounts) > 1e-2:
        for (_, text), c in zip(clues, amounts.tolist(), strict=True):
            if abs(c) < 1e-3:
                yield Finding(Kind.TERM_MISSING, name=part.name, term=text)
            elif abs(c - 1) > 1e-3:
                yield from scaled(f"In {part.name}, {text}", c, failure.known)


def _likeness(operations: list[Operation], right: Any) -> tuple[str, float] | None:
    """Where the learner computes this, in any layout. Failing that, a multiple of it."""
    wanted, found = np.sort(np.asarray(right, float), None), None
    for operation in operations:
        own = np.sort(operation.result.astype(float), None)
        if c := factor(own, wanted) or factor(own[::-1], wanted):
            found = operation.place, c
            if abs(abs(c) - 1) < 3e-4:
                return operation.place, 1
    return found


def first_wrong_step(failure: Failure, is_related: bool) -> Iterator[Finding]:
    """Look for each step of the answer among all that the learner computes."""
    if not (steps := failure.exercise.clues("step")):
        return
    right, operations = _right_steps(failure), _operations(failure)
    steps = [(names, text) for names, text in steps if names[0] in right]  # it may return early
    found = {names[0]: _likeness(operations, right[names[0]]) for names, _ in steps}
    exact = {name: like[0] for name, like in found.items() if like and like[1] == 1}
    fine = {*exact, *(part.name for part in failure.parts if not part.is_wrong)}
    missing = [(names[0], text) for names, text in steps if not fine & set(names)]
    had = [f"{text} ({exact[names[0]]})" for names, text in steps if names[0] in exact]
    if had and (missing or not is_related):
        yield Finding(Kind.RIGHT_STEPS, steps=had)
    if not missing:
        yield from [Finding(Kind.LATER)] * bool(had and not is_related)
    elif like := found[missing[0][0]]:
        yield from scaled(f"At {like[0]}, what it has for {missing[0][1]}", like[1], failure.known)
        yield Finding(Kind.THERE)
    else:
        yield Finding(Kind.STEP_MISSING, step=missing[0][1])
