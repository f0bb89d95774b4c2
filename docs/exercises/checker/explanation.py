"""Say why a result is wrong: which diagnoses are made, in which order, and the example after them.

To add a diagnosis, give findings.py a kind, write a function that yields it, and call that here.
"""

import re
import textwrap
import traceback
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from jax_transformer import Config

from . import dependence, probes, slips, steps
from .differences import Part, inputs, numbers
from .failure import Failure, Inconclusive, attempt, quickly, right_result
from .findings import Finding, Kind, in_words
from .relations import relation

STRICT = False  # the tests set it, so that a bug in a diagnosis raises
_PRINTABLE = np.ndarray, np.generic, int, float, str, list, Config


def _group(part: Part) -> str:
    return re.sub(r"\['[^']*\.[^']*'\]$", "", part.name)  # without a variable's name


class _Explanation:
    def __init__(self, failure: Failure) -> None:
        self.failure, self.part = failure, failure.wrong[0]
        self.has_its_own_advice = bool(failure.index and failure.case.look)

    @cached_property
    def related(self) -> list[Finding]:
        others = {f"the given {name}": A for name, A in self.failure.inputs.items()}
        others |= {f"the right {part.name}": part.right for part in self.failure.parts}
        others = {name: A for name, A in others.items() if isinstance(A, np.ndarray)}
        others = {name: A.astype(float) for name, A in others.items() if A.dtype.kind in "fiu"}
        for part in self.failure.wrong[:4]:
            rest = {name: A for name, A in others.items() if name != f"the right {part.name}"}
            if findings := relation(part, self.failure.known, rest):
                return findings
        return []

    @cached_property
    def moves(self) -> dependence.Moves:
        return {} if self.has_its_own_advice else dependence.all_moves(self.failure)

    def _which(self) -> Iterator[Finding]:
        failure = self.failure
        wrong = list(dict.fromkeys(map(_group, failure.wrong)))
        if right := [
            name for name in dict.fromkeys(map(_group, failure.parts)) if name not in wrong
        ]:
            yield Finding(Kind.SOME_RIGHT, right=right, wrong=wrong)
        alike = [part for part in failure.parts if _group(part) == wrong[0]]
        names = [part.name.removeprefix(wrong[0]).strip("[]") for part in alike if part.is_wrong]
        if len(names) < len(alike):
            yield Finding(Kind.SOME_ENTRIES, name=wrong[0], entries=names)
        yield from self.related
        for only, text in failure.exercise.clues("only"):
            if set(only) == set(wrong) and all(part.is_comparable for part in failure.wrong):
                yield Finding(Kind.CLUE, clue=text)

    def _measured(self) -> Iterator[Finding]:
        failure, part = self.failure, self.part
        is_a_fact = isinstance(failure.yours, probes.Facts)
        if part.problem and is_a_fact:
            yield Finding(Kind.NOT_COMPARABLE, problem=part.problem)
        else:
            yield from self._which()
        if not part.is_comparable:
            return
        is_finite = np.isfinite(part.yours).all()
        if failure.case.probe is probes.differentiated and part is not failure.parts[0]:
            yield Finding(Kind.WRONG_SLOPE if is_finite else Kind.NAN_SLOPE)
            return
        is_another = any(finding.kind is Kind.JUST_ANOTHER for finding in self.related)
        with suppress(Inconclusive):
            if is_finite and not (self.has_its_own_advice or is_another or is_a_fact):
                yield from dependence.dependence(failure, self.moves)
        with suppress(Inconclusive):
            if is_finite:
                yield from steps.first_wrong_step(failure, bool(self.related))
            else:
                yield from steps.not_finite(failure)

    def _findings(self) -> list[Finding]:
        if findings := list(steps.terms(self.failure)):
            return findings
        findings = list(self._measured())
        is_enough = any(finding.kind in (Kind.NEARLY, Kind.UNDERFLOW) for finding in findings)
        if self.failure.case.look and not is_enough:
            findings.append(Finding(Kind.CLUE, clue=self.failure.case.look))
        return findings

    def _small_example(self) -> str:
        """The inputs and the numbers, in a size that can be read, if it fails there too."""
        failure, exercise = self.failure, self.failure.exercise
        failure.be_patient()
        tiny = exercise.cases(True)[failure.index]
        yours = attempt(quickly(tiny), failure.function, *tiny.args)
        parts = failure.compared(yours, right_result(exercise, failure.index, True), tiny)
        wrong = [part for part in parts if part.name == self.part.name and part.is_wrong]
        given: dict[str, Any] = {}
        for name, arg in zip(exercise.parameters, tiny.args, strict=False):
            given |= {name: arg} if isinstance(arg, str | list) else probes.leaves(arg, name)
        given = {name: value for name, value in given.items() if any(self.moves.get(name, [1]))}
        given = {name: value for name, value in given.items() if isinstance(value, _PRINTABLE)}
        is_same = repr(tiny.args) == repr(failure.case.args)
        shown = inputs("With these inputs:" if is_same else "In a smaller example:", given)
        return f"{shown}\n{numbers(wrong[0])}" if shown and wrong else ""

    def text(self) -> str:
        """The cause first, and the numbers after it."""
        usual = chain(slips.thrown_away(self.failure), slips.known_slips(self.failure))
        if finding := next(usual, None):
            return textwrap.fill(in_words(finding), 96)
        findings, example = self._findings(), numbers(self.part)
        is_about_this_case = self.related or any(finding.has_numbers for finding in findings)
        if example and (self.part.problem or not is_about_this_case):
            with suppress(Inconclusive):  # a second mistake, which can wait
                example = self._small_example() or example
        words = textwrap.fill(" ".join(map(in_words, findings)), 96)
        return "\n\n".join(filter(None, [words, example]))


@np.errstate(all="ignore")
def explanation(failure: Failure) -> str:
    try:
        return _Explanation(failure).text()
    except Exception as error:
        if STRICT:
            raise
        bug = traceback.format_exception_only(error)[-1].strip()
        facts = failure.wrong[0].problem or numbers(failure.wrong[0])
        return f"{facts}\n\nThe checker failed to find out more, through a bug of its own: {bug}"
