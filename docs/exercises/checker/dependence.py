"""A diagnosis by experiment: change an input, and see whether the result moves as it should."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from jax_transformer import Recipe

from .failure import Failure, Inconclusive, attempt, letters_of, quickly
from .findings import Finding, Kind
from .probes import mapped

Moves = dict[str, tuple[float, float]]  # for each input, how far yours moves, and the right one


def _nudged(value: Any) -> Any:
    if isinstance(value, float):
        return 0.7 * value
    if value.dtype.kind == "f":
        return (value * np.random.default_rng(0).uniform(0.5, 1.5, value.shape)).astype("f")
    return np.where(value > 0, value - 1, 1).astype(value.dtype) if value.ndim else value + 1


def _moves(failure: Failure, name: str, value: Any, where: Any = ...) -> tuple[float, float]:
    """How far the first wrong part moves, if this input has this value."""
    failure.be_patient()
    pairs = zip(failure.exercise.parameters, failure.case.args, strict=False)
    args = [mapped(lambda path, A: value if path == name else A, arg, own) for own, arg in pairs]
    part, moves = failure.wrong[0], []
    for function, before in (failure.function, part.yours), (failure.exercise.answer, part.right):
        result = attempt(quickly(failure.case), function, *args)
        after = {p.name: p.yours for p in failure.compared(result, result, failure.case)}
        if part.name not in after or np.shape(after[part.name]) != before.shape:
            raise Inconclusive
        moves.append(abs(after[part.name] - before)[where].max() / (abs(before).max() or 1))
    return moves[0], moves[1]


def _other_inputs(failure: Failure) -> Iterator[tuple[str, str, Any]]:
    """What to call each, the input that it is or is in, and that input's new value."""
    for name, value in failure.inputs.items():
        if isinstance(value, np.ndarray | np.generic | float):
            yield name, name, _nudged(value)
        elif isinstance(value, Recipe):
            for field, number in vars(value).items():
                if isinstance(number, float):
                    yield f"{name}.{field}", name, replace(value, **{field: _nudged(number)})


def all_moves(failure: Failure) -> Moves:
    found = {}
    for label, name, value in _other_inputs(failure) if failure.wrong[0].is_comparable else ():
        with suppress(Inconclusive):
            found[label] = _moves(failure, name, value)
    return found


def _mixing_along(failure: Failure, name: str, axis: int, out: int, noun: str) -> Iterator[Finding]:
    A = failure.inputs[name]
    last = A.shape[axis] - 1
    for changed, seen in (last, last - 1), (last, 0), (0, last), (last, last):
        other = A.copy()
        np.moveaxis(other, axis, 0)[changed] = np.moveaxis(_nudged(A), axis, 0)[changed]
        if seen < failure.wrong[0].right.shape[out]:
            yours, right = _moves(failure, name, other, (slice(None),) * out + (seen,))
            if max(yours, right) > 1e-3 and min(yours, right) == 0:
                kind, part = Kind.MIXES if yours else Kind.DOES_NOT_MIX, failure.wrong[0]
                yield Finding(
                    kind, name=part.name, noun=noun, seen=seen, other=name, changed=changed
                )


def _mixing(failure: Failure) -> Iterator[Finding]:
    """Change one row or position of an input, and see whether another of the result moves."""
    for letters, noun in ("[ts]", "position"), ("[b]", "row"):
        out = re.search(letters, failure.wrong[0].axes)
        for name, A in failure.inputs.items():
            axis = re.search(letters, letters_of(name, A))
            if out and axis and A.shape[axis.start()] > 1:
                yield from _mixing_along(failure, name, axis.start(), out.start(), noun)


def dependence(failure: Failure, moves: Moves) -> Iterator[Finding]:
    name = failure.wrong[0].name
    unused = [key for key, (yours, right) in moves.items() if yours == 0 and right > 1e-3]
    needless = [key for key, (yours, right) in moves.items() if yours > 1e-3 and right == 0]
    if unused:
        yield Finding(Kind.UNUSED, name=name, inputs=unused)
    if needless:
        yield Finding(Kind.NEEDLESS, name=name, inputs=needless)
    if not (unused or needless) and (first := next(_mixing(failure), None)):
        yield first
